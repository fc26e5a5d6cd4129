// The only file that includes cudnn-frontend, which is slow to compile.
#include "attention_graph.hpp"

#include <dlfcn.h>

#include <set>

#include "../cudnn/cudnn_library.hpp"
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

int64_t uid_of(DocumentTable::Array array) { return backward_ports + 1 + array; }

DocumentTable::Array offsets_of(Port port) {
  if (port == Port::statistics) return DocumentTable::statistics_offsets;
  return port == Port::out || port == Port::dout ? DocumentTable::out_offsets : DocumentTable::qkv_offsets;
}

class GraphWriter {
 public:
  GraphWriter(fe::graph::Graph& graph, const GraphRequest& request)
      : graph_(graph), request_(request), slice_(request.slice) {}

  void write() {
    fe::cudnn_dlhandle = cudnn_library().handle();
    graph_.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT)
        .set_sm_version(request_.capability);
    if (slice_.ragged()) add_table();
    const Tensor query = input(Port::query);
    const Tensor key = input(Port::key);
    const Tensor value = input(Port::value);
    if (!request_.backward) {
      const auto [out, statistics] =
          graph_.sdpa(query, key, value, attributes<fe::graph::SDPA_attributes>().set_generate_stats(true));
      output(out, Port::out);
      output(statistics, Port::statistics);
      return;
    }
    auto backward = attributes<fe::graph::SDPA_backward_attributes>();
    backward.set_deterministic_algorithm(request_.deterministic);
    // Otherwise cuDNN's fp32 sums have room for the longest document in every slot.
    const int64_t tokens = slice_.samples * slice_.whole.sequence;
    if (slice_.ragged()) backward.set_max_total_seq_len_q(tokens).set_max_total_seq_len_kv(tokens);
    const auto [dquery, dkey, dvalue] =
        graph_.sdpa_backward(query, key, value, input(Port::out), input(Port::dout), input(Port::statistics), backward);
    output(dquery, Port::dquery);
    output(dkey, Port::dkey);
    output(dvalue, Port::dvalue);
  }

 private:
  void add_table() {
    const int64_t slots = slice_.samples * slice_.documents.slots;
    for (int array = 0; array < DocumentTable::arrays; ++array) {
      table_[array] = graph_.tensor(fe::graph::Tensor_attributes()
                                        .set_uid(uid_of(static_cast<DocumentTable::Array>(array)))
                                        .set_dim({array == DocumentTable::lengths ? slots : slots + 1, 1, 1, 1})
                                        .set_stride({1, 1, 1, 1})
                                        .set_data_type(fe::DataType_t::INT32));
    }
  }

  fe::graph::Tensor_attributes& describe(fe::graph::Tensor_attributes& tensor, Port port) const {
    const TensorView view = view_of(slice_, port);
    if (slice_.ragged()) tensor.set_ragged_offset(table_[offsets_of(port)]);
    return tensor.set_uid(uid_of(port))
        .set_dim(view.extents)
        .set_stride(view.strides)
        .set_data_type(port == Port::statistics ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16);
  }
  Tensor input(Port port) const {
    fe::graph::Tensor_attributes tensor;
    return graph_.tensor(describe(tensor, port));
  }
  void output(const Tensor& tensor, Port port) const { describe(*tensor, port).set_output(true); }

  template <class Attributes>
  Attributes attributes() const {
    const kernels::AttentionForm& form = request_.form;
    Attributes own;
    own.set_attn_scale(kernels::AttentionGeometry{slice_.whole, form}.scale());
    if (form.causal) own.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT).set_diagonal_band_right_bound(0);
    if (form.window > 0 && form.window < view_of(slice_, Port::key).extents[2])
      own.set_diagonal_band_left_bound(static_cast<int>(form.window));
    const Tensor& lengths = table_[DocumentTable::lengths];
    if (slice_.ragged()) own.set_padding_mask(true).set_seq_len_q(lengths).set_seq_len_kv(lengths);
    return own;
  }

  fe::graph::Graph& graph_;
  const GraphRequest& request_;
  const AttentionSlice& slice_;
  std::array<Tensor, DocumentTable::arrays> table_;
};

std::string obstacle_in(fe::error_t status) {
  if (status.is_good()) return {};
  const std::string message = status.get_message();
  return fmt::format("cuDNN says: {}", message.substr(0, message.find('\n')));
}

class CudnnGraph final : public AttentionGraph {
 public:
  explicit CudnnGraph(const GraphRequest& request)
      : ports_(request.backward ? backward_ports : forward_ports), ragged_(request.slice.ragged()) {
    GraphWriter(graph_, request).write();
  }

  std::string validate() { return obstacle_in(graph_.validate()); }
  std::string build() { return obstacle_in(graph_.build(cudnn_handle(), {fe::HeurMode_t::A, fe::HeurMode_t::B})); }
  int64_t workspace_bytes() const override { return graph_.get_workspace_size(); }

  int build_more_plans(int64_t workspace_bytes) override {
    std::string name;
    if (graph_.get_plan_name(name).is_bad()) return 1;
    std::set<std::string> seen = {name};
    for (int64_t index = 0; index < graph_.get_execution_plan_count() && seen.size() < most_plans; ++index) {
      if (graph_.get_plan_name_at_index(index, name).is_good() && seen.insert(name).second &&
          graph_.build_plan_at_index(index).is_good() &&
          graph_.get_workspace_size_plan_at_index(index) <= workspace_bytes)
        others_.push_back(index);
    }
    return 1 + static_cast<int>(others_.size());
  }
  void choose(int plan) override { chosen_ = plan; }

  void run(const PortAddresses& addresses, const DocumentTable& documents, void* workspace,
           cudaStream_t stream) const override {
    std::unordered_map<int64_t, void*> bound;
    for (int port = 0; port < ports_; ++port) bound[uid_of(static_cast<Port>(port))] = addresses[port];
    for (int index = 0; ragged_ && index < DocumentTable::arrays; ++index) {
      const auto array = static_cast<DocumentTable::Array>(index);
      bound[uid_of(array)] = documents.array(0, array);
    }
    const std::string obstacle = obstacle_in(
        chosen_ == 0 ? graph_.execute(cudnn_on(stream), bound, workspace)
                     : graph_.execute_plan_at_index(cudnn_on(stream), bound, workspace, others_[chosen_ - 1]));
    if (!obstacle.empty()) fail("attention failed. {}", obstacle);
  }

 private:
  // Each takes a compilation.
  static constexpr size_t most_plans = 4;

  int ports_;
  bool ragged_;
  fe::graph::Graph graph_;
  std::vector<int64_t> others_;
  int chosen_ = 0;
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
