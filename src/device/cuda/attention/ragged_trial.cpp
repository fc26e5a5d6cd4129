#include "ragged_trial.hpp"

#include "../launcher.hpp"

namespace tessera::cuda {
namespace {

constexpr const char* trying = "trying ragged attention";

// One sample of an output, which has `pitch` elements for each token. Each part is compared on its own, so that a large
// gradient cannot hide a small one.
struct TrialOutput {
  Ref tensor;
  DType type{};
  int64_t pitch = 0;
  Range columns;

  std::vector<float> read(const kernels::AttentionShape& shape, int64_t sample, cudaStream_t stream) const {
    std::vector<float> values(shape.sequence * columns.size());
    with_real_type(type, [&]<class T>(T) {
      std::vector<T> stored(values.size());
      const T* first = tensor.as<T>() + sample * shape.sequence * pitch + columns.begin;
      const size_t width = columns.size() * sizeof(T);
      check(cudaMemcpy2DAsync(stored.data(), width, first, pitch * sizeof(T), width, shape.sequence,
                              cudaMemcpyDeviceToHost, stream),
            trying);
      check(cudaStreamSynchronize(stream), trying);
      std::ranges::transform(stored, values.begin(), [](T value) { return static_cast<float>(value); });
    });
    return values;
  }
};

std::vector<TrialOutput> outputs_of(const AttentionOperands& k) {
  const kernels::AttentionShape& shape = k.shape;
  const int64_t queries = shape.out_width(), keys = shape.kv_heads * shape.head_width;
  if (!k.dqkv)
    return {{k.out, shape.type, queries, {0, queries}}, {k.statistics, DType::f32, shape.heads, {0, shape.heads}}};
  return {{k.dqkv, shape.type, shape.qkv_width(), {0, queries}},
          {k.dqkv, shape.type, shape.qkv_width(), {queries, queries + keys}},
          {k.dqkv, shape.type, shape.qkv_width(), {queries + keys, shape.qkv_width()}}};
}

// Of the first sample and the last.
std::vector<std::vector<float>> read_results(const AttentionOperands& k, cudaStream_t stream) {
  std::vector<std::vector<float>> results;
  for (const TrialOutput& output : outputs_of(k)) {
    for (const int64_t sample : {int64_t{0}, k.shape.samples - 1})
      results.push_back(output.read(k.shape, sample, stream));
  }
  return results;
}

bool agrees_on(TrialRow row, const AttentionOperands& operands, cudaStream_t stream,
               const std::function<void(const Kernel&)>& launch_blocked, const std::function<void()>& launch_fused) {
  const kernels::AttentionShape& shape = operands.shape;
  const std::vector<int32_t> positions = trial_positions(shape, row);
  check(cudaMemcpyAsync(operands.form.positions.address, positions.data(), std::span(positions).size_bytes(),
                        cudaMemcpyHostToDevice, stream),
        trying);
  fill_with_noise(operands.qkv.address, shape.qkv(), 1, stream);
  launch_blocked(operands.forward());
  if (operands.dqkv) {
    fill_with_noise(operands.dout.address, shape.out(), 2, stream);
    launch_blocked(operands);
  }
  const std::vector<std::vector<float>> blocked = read_results(operands, stream);
  // So that an element which cuDNN leaves alone shows.
  for (const TrialOutput& output : outputs_of(operands))
    fill_with_noise(output.tensor.address, kernels::reals(output.type, shape.tokens() * output.pitch), 3, stream);
  launch_fused();
  return std::ranges::equal(read_results(operands, stream), blocked, results_agree);
}

}  // namespace

bool passes_ragged_trial(const AttentionOperands& operands, cudaStream_t stream,
                         const std::function<void(const Kernel&)>& launch_blocked,
                         const std::function<void()>& launch_fused) {
  return agrees_on(TrialRow::every_class, operands, stream, launch_blocked, launch_fused) &&
         agrees_on(TrialRow::short_documents, operands, stream, launch_blocked, launch_fused);
}

}  // namespace tessera::cuda
