#include "tessera/execute/ports.hpp"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

struct DerivedFeed {
  std::string name, source;
  int64_t run = 0, source_run = 0;  // The values in one run of samples.
  Feed::Derivation derive;

  void add_to(Batch& batch) const {
    const std::span<const int32_t> from = batch.feed<int32_t>(source);
    const int64_t runs = std::ssize(from) / source_run;
    std::vector<int32_t> values(runs * run);
    for (int64_t index = 0; index < runs; ++index)
      derive(from.subspan(index * source_run, source_run), std::span(values).subspan(index * run, run));
    batch.feeds[name] = std::move(values);
  }
};

}  // namespace

Ports::Ports(const CompiledModel& model, const Mesh& mesh, int rank, const Executor& executor)
    : model_(model), mesh_(mesh), rank_(rank), executor_(executor) {}

std::byte* Ports::address(int buffer) const {
  const StateLayout& layout = model_.states[mesh_.pipeline_rank_of(rank_)];
  return layout.ports[buffer] ? executor_.address(layout.buffers[layout.ports[buffer].slot]) : nullptr;
}

std::byte* Ports::host_address(TensorId tensor) const {
  const Port& port = model_.ports.places.at(tensor);
  if (port.buffer == PortLayout::feeds) return address(PortLayout::host_feeds) + port.offset;
  if (port.buffer == PortLayout::totals) return address(PortLayout::host_totals) + port.offset;
  return address(port.buffer);
}

std::function<void(Batch&)> Ports::derivation() const {
  const Graph& graph = model_.graph;
  std::vector<DerivedFeed> feeds;
  for (const Feed& feed : graph.feeds) {
    if (feed.derive == nullptr) continue;
    const int64_t samples = model_.ports.places.at(feed.tensor).run_samples;
    feeds.push_back({.name = graph.tensors[feed.tensor].name,
                     .source = graph.tensors[feed.source].name,
                     .run = samples * graph.row_type(feed.tensor).elements(),
                     .source_run = samples * graph.row_type(feed.source).elements(),
                     .derive = feed.derive});
  }
  return [feeds](Batch& batch) {
    for (const DerivedFeed& feed : feeds) feed.add_to(batch);
  };
}

void Ports::stage(const Batch& batch, const StepValues& values) const {
  const Graph& graph = model_.graph;
  std::memcpy(host_address(graph.step), &values, sizeof values);
  auto* coordinates = reinterpret_cast<int32_t*>(host_address(graph.coordinates));
  for (Axes axes = 0; axes <= all_axes; ++axes) coordinates[axes] = mesh_.position(axes, rank_);
  for (const Feed& feed : graph.feeds) {
    const Tensor& tensor = graph.tensors[feed.tensor];
    const auto found = batch.feeds.find(tensor.name);
    if (found == batch.feeds.end() && batch.lacks_targets && !feed.model_input) continue;
    if (found == batch.feeds.end()) fail("the model reads the feed {}, which its data lacks", tensor.name);
    const int64_t bytes = model_.ports.places.at(feed.tensor).stride * model_.ports.microbatches;
    // Of whole samples, a context rank takes a piece of each line.
    const int64_t parts = feed.context_dimension && !batch.part ? mesh_.context() : 1;
    const Shape& shape = tensor.type.shape;
    const int64_t piece =
        parts == 1
            ? bytes
            : element_count(Shape(shape.begin() + static_cast<ptrdiff_t>(*feed.context_dimension), shape.end())) *
                  size_of(tensor.type.dtype) / parts;
    const int64_t own = parts == 1 ? 0 : mesh_.position(mesh_.context_axes(), rank_);
    const auto copy = [&]<class Element>(const std::vector<Element>& rows) {
      const DType type = std::is_integral_v<Element> ? DType::i32 : DType::f32;
      if (type != tensor.type.dtype || std::ssize(rows) * size_of(type) != parts * bytes) {
        fail("the data has {} values of {} for the feed {}, and the model reads {} of {}", rows.size(), name_of(type),
             tensor.name, parts * bytes / size_of(tensor.type.dtype), name_of(tensor.type.dtype));
      }
      std::byte* place = host_address(feed.tensor);
      for (int64_t done = 0; place != nullptr && done < bytes; done += piece)
        std::memcpy(place + done, &std::as_bytes(std::span(rows))[done * parts + own * piece], piece);
    };
    std::visit(copy, found->second);
  }
}

std::span<Fp8Range> Ports::ranges(TensorId tensor) const {
  return {reinterpret_cast<Fp8Range*>(host_address(tensor)), static_cast<size_t>(model_.graph.type(tensor).rows())};
}

Sums Ports::sums() const {
  Sums sums;
  for (const Result& result : model_.graph.results) {
    if (result.kind == Result::Kind::sum && model_.graph.type(result.tensor).shape.empty())
      sums[result.name] += *reinterpret_cast<double*>(host_address(result.tensor));
  }
  return sums;
}

std::vector<std::vector<double>> Ports::lists(const std::string& result) const {
  std::vector<std::vector<double>> found;
  for (const Result& own : model_.graph.results) {
    if (own.name != result) continue;
    const auto* first = reinterpret_cast<const double*>(host_address(own.tensor));
    found.emplace_back(first, first + model_.graph.type(own.tensor).elements());
  }
  return found;
}

double Ports::gradient_squares() const {
  return reinterpret_cast<const StepTotals*>(address(PortLayout::host_totals))->gradient_squares;
}

std::vector<float> Ports::rows(const std::string& result, Range wanted) const {
  const Result& own = model_.graph.result(result);
  const TensorId tensor = own.host;
  const TensorType row = model_.graph.row_type(tensor);
  const int64_t elements = row.elements() / (own.context_dimension ? mesh_.context() : 1);
  std::vector<float> values(wanted.size() * elements);
  with_real_type(row.dtype, [&]<class Real>(Real) {
    const Real* first = reinterpret_cast<const Real*>(host_address(tensor)) + wanted.begin * elements;
    std::transform(first, first + values.size(), values.begin(), [](Real value) { return static_cast<float>(value); });
  });
  return values;
}

}  // namespace tessera
