// The only file that includes cudnn-frontend, which is slow to compile.
#include "attention_graph.hpp"

#include <dlfcn.h>

#include "../cudnn/cudnn_library.hpp"
#include "attention_blocks.hpp"
#include "tessera/core/error.hpp"

namespace {

// The frontend opens the CUDA runtime of every major version, and throws on a node that has two.
void* open_unless_other_runtime(const char* file, int flags) {
  const bool other = std::string_view(file).starts_with("libcudart") && file != tessera::cuda::runtime_library();
  return other ? nullptr : dlopen(file, flags);
}

}  // namespace

#define dlopen open_unless_other_runtime
#include <cudnn_frontend.h>
#undef dlopen

// The frontend looks cuDNN's functions up here.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace tessera::cuda {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

int64_t uid_of(Port port) { return static_cast<int64_t>(port) + 1; }

fe::graph::Tensor_attributes& describe(fe::graph::Tensor_attributes& tensor, const AttentionSlice& slice, Port port) {
  const TensorView view = view_of(slice, port);
  return tensor.set_uid(uid_of(port))
      .set_dim(view.extents)
      .set_stride(view.strides)
      .set_data_type(port == Port::statistics ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16);
}

template <class Attributes>
Attributes causal(const AttentionSlice& slice) {
  Attributes attributes;
  attributes.set_attn_scale(score_scale(slice.whole))
      .set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT)
      .set_diagonal_band_right_bound(0);
  return attributes;
}

void describe(fe::graph::Graph& graph, const GraphRequest& request) {
  fe::cudnn_dlhandle = cudnn_library().handle();
  graph.set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT)
      .set_sm_version(request.capability);
  const auto input = [&](Port port) {
    fe::graph::Tensor_attributes tensor;
    return graph.tensor(describe(tensor, request.slice, port));
  };
  const auto output = [&](const Tensor& tensor, Port port) { describe(*tensor, request.slice, port).set_output(true); };
  const Tensor query = input(Port::query);
  const Tensor key = input(Port::key);
  const Tensor value = input(Port::value);
  if (!request.backward) {
    const auto [out, statistics] =
        graph.sdpa(query, key, value, causal<fe::graph::SDPA_attributes>(request.slice).set_generate_stats(true));
    output(out, Port::out);
    output(statistics, Port::statistics);
    return;
  }
  const auto [dquery, dkey, dvalue] = graph.sdpa_backward(
      query, key, value, input(Port::out), input(Port::dout), input(Port::statistics),
      causal<fe::graph::SDPA_backward_attributes>(request.slice).set_deterministic_algorithm(request.deterministic));
  output(dquery, Port::dquery);
  output(dkey, Port::dkey);
  output(dvalue, Port::dvalue);
}

std::string obstacle_in(fe::error_t status) {
  if (status.is_good()) return {};
  const std::string message = status.get_message();
  return fmt::format("cuDNN says: {}", message.substr(0, message.find('\n')));
}

class CudnnGraph final : public AttentionGraph {
 public:
  explicit CudnnGraph(const GraphRequest& request) : ports_(request.backward ? backward_ports : forward_ports) {
    describe(graph_, request);
  }

  std::string validate() { return obstacle_in(graph_.validate()); }
  std::string build() { return obstacle_in(graph_.build(cudnn_handle(), {fe::HeurMode_t::A})); }
  int64_t workspace_bytes() const override { return graph_.get_workspace_size(); }

  void run(const PortAddresses& addresses, void* workspace, cudaStream_t stream) const override {
    std::unordered_map<int64_t, void*> bound;
    for (int port = 0; port < ports_; ++port) bound[uid_of(static_cast<Port>(port))] = addresses[port];
    const std::string obstacle = obstacle_in(graph_.execute(cudnn_on(stream), bound, workspace));
    if (!obstacle.empty()) fail("attention failed. {}", obstacle);
  }

 private:
  int ports_;
  fe::graph::Graph graph_;
};

}  // namespace

BuiltGraph build_attention_graph(const GraphRequest& request) {
  auto graph = std::make_unique<CudnnGraph>(request);
  std::string obstacle = graph->build();
  if (!obstacle.empty()) return {.obstacle = std::move(obstacle)};
  return {.graph = std::move(graph)};
}

std::string validate_attention_graph(const GraphRequest& request) { return CudnnGraph(request).validate(); }

}  // namespace tessera::cuda
