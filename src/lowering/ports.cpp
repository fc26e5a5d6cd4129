#include <algorithm>
#include <cstddef>
#include <utility>

#include "program_passes.hpp"
#include "tessera/sharding/shard.hpp"

namespace tessera {

bool StateLayout::touches_port(const Copy& copy) const {
  return std::ranges::any_of(ports,
                             [&](const Ref& port) { return port.slot == copy.from.slot || port.slot == copy.to.slot; });
}

namespace lowering {
namespace {

class PortWriter {
 public:
  explicit PortWriter(const ShardedGraph& sharded) : sharded_(sharded), graph_(sharded.graph) {}

  PortLayout run() {
    layout_.microbatches = microbatches();
    share_with_feeds(graph_.step, 1);
    share_with_feeds(graph_.coordinates, 1);
    for (const Feed& feed : graph_.feeds) {
      Port& port = feed.streamed ? add_host_rows(feed.tensor) : share_with_feeds(feed.tensor, microbatches());
      port.stride = bytes(feed.tensor);
      if (feed.derive != nullptr) port.run_samples = sharded_.run_samples.at(feed.tensor);
    }
    layout_.ranges.begin = layout_.buffers[PortLayout::feeds].bytes;
    for (const RangeTensor& ranges : graph_.ranges) share_with_feeds(ranges.tensor, 1);
    layout_.ranges.end = layout_.buffers[PortLayout::feeds].bytes;
    for (const Result& result : graph_.results) {
      if (result.kind == Result::Kind::sum) add_sum(result);
      if (result.host != no_tensor) add_host_rows(result.host).stride = bytes(result.host);
    }
    for (const Constant& constant : graph_.constants) add_buffer(constant.tensor, bytes(constant.tensor), Pool::device);
    for (const StateTensor& state : graph_.states) add_buffer(state.tensor, bytes(state.tensor), Pool::device);
    layout_.buffers[PortLayout::host_feeds].bytes = layout_.buffers[PortLayout::feeds].bytes;
    layout_.buffers[PortLayout::host_totals].bytes = layout_.buffers[PortLayout::totals].bytes;
    return std::move(layout_);
  }

 private:
  int microbatches() const { return sharded_.plan.microbatches; }
  // On one rank, for one microbatch.
  int64_t bytes(TensorId tensor) const {
    return shard_type(graph_.type(tensor), sharded_.shardings[tensor], sharded_.plan.mesh).bytes();
  }

  Port& append(TensorId tensor, int buffer, int64_t size) {
    int64_t& end = layout_.buffers[buffer].bytes;
    return layout_.places[tensor] = {buffer, std::exchange(end, checked_add(end, size))};
  }

  Port& add_buffer(TensorId tensor, int64_t size, Pool pool) {
    layout_.buffers.push_back({graph_.full_name(tensor), pool});
    return append(tensor, static_cast<int>(layout_.buffers.size()) - 1, size);
  }

  Port& share_with_feeds(TensorId tensor, int copies) {
    return append(tensor, PortLayout::feeds, round_up(checked_multiply(bytes(tensor), copies), buffer_alignment));
  }

  Port& add_host_rows(TensorId tensor) {
    return add_buffer(tensor, checked_multiply(bytes(tensor), microbatches()), Pool::host);
  }

  // Each sum has a place of its own, since one may be replicated where another is partial.
  void add_sum(const Result& result) {
    if (&result == &graph_.result(loss_result)) {
      layout_.places[result.tensor] = {PortLayout::totals, offsetof(StepTotals, loss)};
    } else {
      append(result.tensor, PortLayout::totals, bytes(result.tensor));
    }
  }

  const ShardedGraph& sharded_;
  const Graph& graph_;
  PortLayout layout_ = {{{"feeds"},
                         {"host feeds", Pool::host},
                         {"totals", Pool::device, sizeof(StepTotals)},
                         {"host totals", Pool::host}}};
};

}  // namespace

PortLayout lay_out_ports(const ShardedGraph& sharded) { return PortWriter(sharded).run(); }

}  // namespace lowering
}  // namespace tessera
