#include "tessera/machine/kernel_time.hpp"

#include <algorithm>
#include <cmath>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/overloaded.hpp"

namespace tessera {
namespace {

using namespace kernels;

double real(int64_t count) { return static_cast<double>(count); }

// One product over the causal half of the scores. The forward pass has two, and the backward pass five.
double causal_matmul(const AttentionShape& shape) {
  return real(shape.tokens() * shape.out_width()) * real(shape.sequence + 1);
}

double matmul_rate(DType type, const Processor& processor) {
  return type == DType::bf16 ? processor.bf16_rate : processor.fp32_rate;
}

// A table counts only with the rows that the tokens can name.
template <class Lookup>
void keep_named_rows(Kernel& kernel) {
  if (auto* lookup = std::get_if<Lookup>(&kernel)) lookup->rows = std::min(lookup->rows, lookup->tokens);
}

// Bytes by what happens to them.
struct Footprint {
  double read = 0, written = 0, updated = 0;
};

Footprint footprint_of(Kernel kernel) {
  if (const auto* k = std::get_if<Slice>(&kernel)) return {real(k->shape.part_bytes()), real(k->shape.part_bytes())};
  if (const auto* k = std::get_if<KeepFirst>(&kernel)) return {.written = real(k->bytes)};
  keep_named_rows<Embed>(kernel);
  keep_named_rows<EmbedBackward>(kernel);
  Footprint bytes;
  for (const Operand& operand : operands_of(kernel)) {
    if (operand.access == Access::read) bytes.read += real(operand.bytes);
    if (operand.access == Access::write) bytes.written += real(operand.bytes);
    if (operand.access == Access::update) bytes.updated += real(operand.bytes);
  }
  return bytes;
}

// The efficiencies are those of 1,024 positions and heads 64 wide. A narrow head loses as a thin product does, and a
// short sequence through the tiles on its diagonal, half of whose scores are masked.
double attention_seconds(double operations, const AttentionShape& shape, double efficiency,
                         const Processor& processor) {
  const DType type = processor.kind == DeviceKind::cpu ? DType::f32 : shape.type;
  const double rate = matmul_rate(type, processor);
  if (processor.operand_bandwidth == 0) return operations / rate / efficiency;
  const double half_rate_side = rate * real(size_of(type)) / (2 * processor.operand_bandwidth);
  const auto slowness = [&](int64_t sequence, int64_t width) {
    return (1 + half_rate_side / real(width)) * (1 + 128 / std::max(real(sequence), 64.0));
  };
  return operations / rate / efficiency * slowness(shape.sequence, shape.head_width) / slowness(1024, 64);
}

double dense_seconds(double operations, double bytes, DType type, const Processor& processor) {
  return operations / matmul_rate(type, processor) +
         (processor.operand_bandwidth > 0 ? bytes / processor.operand_bandwidth : 0);
}

// Channels are padded to whole vectors, and the images are copied into another layout.
double convolution_seconds(WindowShape shape, const Processor& processor) {
  const int64_t lanes = processor.kind == DeviceKind::cpu ? 16 : 8;
  shape.channels = round_up(shape.channels, lanes / 4);
  shape.out_channels = round_up(shape.out_channels, lanes);
  const int64_t bytes = 2 * (shape.x().bytes() + shape.y().bytes()) + shape.weights() * size_of(shape.type);
  return dense_seconds(shape.operations(), real(bytes), shape.type, processor);
}

double matmul_seconds(const Kernel& kernel, const Processor& processor) {
  const double operations = matmul_operations(kernel);
  return std::visit(
      Overloaded{
          [&](const Matmul& k) { return dense_seconds(operations, operand_bytes(kernel), k.in_type, processor); },
          [&](const Attention& k) {
            return attention_seconds(operations, k.shape, processor.attention_efficiency, processor);
          },
          [&](const AttentionBackward& k) {
            return attention_seconds(operations, k.shape, processor.attention_backward_efficiency, processor);
          },
          [&](const auto& k) {
            if constexpr (requires { k.operations(); }) return convolution_seconds(k.shape, processor);
            return 0.0;
          }},
      kernel);
}

// These pass over the model's state once a step, and so never find it in a cache.
bool sweeps_state(const Kernel& kernel) {
  return std::holds_alternative<OptimizerStep>(kernel) || std::holds_alternative<Zero>(kernel) ||
         std::holds_alternative<Sum>(kernel);
}

double traffic_seconds(const Kernel& kernel, const Processor& processor) {
  const Footprint footprint = footprint_of(kernel);
  double bytes = footprint.read + footprint.written + 2 * footprint.updated;
  if (processor.cache_bandwidth == 0) return bytes / processor.memory_bandwidth;
  // A cache fetches what is about to be written, unless the kernel has just read it.
  if (const auto pair = in_place_pair(kernel); !pair || pair->first != pair->second) bytes += footprint.written;
  const double cached = sweeps_state(kernel) ? 0 : processor.cache_bytes / (processor.cache_bytes + bytes);
  return bytes * (cached / processor.cache_bandwidth + (1 - cached) / processor.memory_bandwidth);
}

double elements_of(const LineShape& shape) { return real(shape.outer * shape.length * shape.inner); }

}  // namespace

double matmul_operations(const Kernel& kernel) {
  return std::visit(Overloaded{[](const Matmul& k) { return 2 * real(k.m * k.n) * real(k.k); },
                               [](const Attention& k) { return 2 * causal_matmul(k.shape); },
                               [](const AttentionBackward& k) { return 5 * causal_matmul(k.shape); },
                               [](const auto& k) {
                                 if constexpr (requires { k.operations(); }) return k.operations();
                                 return 0.0;
                               }},
                    kernel);
}

double operand_bytes(const Kernel& kernel) {
  const Footprint bytes = footprint_of(kernel);
  return bytes.read + bytes.written + bytes.updated;
}

double traffic_bytes(const Kernel& kernel) { return operand_bytes(kernel) + footprint_of(kernel).updated; }

// The weights for an element follow the CPU kernels' times, with GELU's set at 30.
double vector_operations(const Kernel& kernel) {
  const auto function = [](const auto& k) { return (k.function == ActivationFunction::relu ? 2 : 30) * real(k.count); };
  return std::visit(
      Overloaded{
          [](const Gelu& k) { return 30 * real(k.count); }, [](const GeluBackward& k) { return 35 * real(k.count); },
          [](const SwiGlu& k) { return 35 * real(k.rows * k.width); },
          [](const SwiGluBackward& k) { return 35 * real(k.rows * k.width); },
          [&](const Activate& k) { return function(k); }, [&](const ActivateBackward& k) { return function(k); },
          [](const Dropout& k) { return 80 * real(k.samples * k.rows * k.columns); },
          [](const Norm& k) { return 30 * real(k.rows * k.width); },
          [](const NormBackward& k) { return 35 * real(k.rows * k.width); },
          [](const GroupNorm& k) { return 30 * elements_of(k.shape); },
          [](const GroupNormBackward& k) { return 35 * elements_of(k.shape); },
          [](const Softmax& k) { return 45 * elements_of(k.shape); },
          [](const SoftmaxCrossEntropy& k) { return 45 * elements_of(k.shape); },
          [](const LogSumExp& k) { return 25 * real(k.rows * k.columns); },
          [](const CrossEntropy& k) { return ((k.log_sums ? 0 : 25) + (k.step ? 20 : 0)) * real(k.rows * k.columns); },
          [](const ColumnSum& k) { return 12 * real(k.rows * k.columns); },
          [](const Sum& k) { return 14 * real(k.count); },
          [](const OptimizerStep& k) { return (k.adam ? 10 : 3) * real(k.count); }, [](const auto&) { return 0.0; }},
      kernel);
}

double kernel_seconds(const Kernel& kernel, const Processor& processor) {
  // A core overlaps its arithmetic with its waits for memory only in part.
  const double streaming =
      std::hypot(traffic_seconds(kernel, processor),
                 processor.vector_rate > 0 ? vector_operations(kernel) / processor.vector_rate : 0);
  return processor.launch_seconds + std::max(matmul_seconds(kernel, processor), streaming);
}

}  // namespace tessera
