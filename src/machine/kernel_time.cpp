#include "tessera/machine/kernel_time.hpp"

#include <algorithm>
#include <cmath>

#include "cuda_attention.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/core/overloaded.hpp"
#include "tessera/machine/cpu_workspace.hpp"
#include "tessera/machine/delta_layout.hpp"

namespace tessera {
namespace {

using namespace kernels;

// The share of the device's rates that blocked attention's small kernels reach. It fits fp32 timed on an H100.
constexpr double blocked_efficiency = 0.75;

// The share of their rate that 8-bit products keep with block scales. It is an estimate.
constexpr double block_scale_efficiency = 0.85;

// What its transforms leave of Winograd's 2.25 times fewer multiplications.
constexpr double winograd_gain = 1.6;

// The share of the fp32 rate that the delta rule's small products keep. It fits a Zen 5, and is an estimate for a GPU.
constexpr double delta_rule_efficiency = 0.6;

// The share of a GPU's rate that CUTLASS's grouped products reach, and that the plain ones do in fp32. Both are
// estimates.
constexpr double grouped_efficiency = 0.55, plain_grouped_efficiency = 0.1;

double real(int64_t count) { return static_cast<double>(count); }

double matmul_rate(DType type, const Processor& processor) {
  return is_bf16(type) ? processor.bf16_rate : processor.fp32_rate;
}

// The efficiencies are those of 1,024 positions and heads 64 wide. A narrow head loses as a thin matmul does, and a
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

// Each block of queries takes its products and a softmax, whose scores pass through memory. A block sees the keys up to
// its last query.
double blocked_seconds(const AttentionGeometry& geometry, bool backward, const Processor& processor) {
  const AttentionShape& shape = geometry.shape;
  const AttentionBlocking blocking = blocking_of(geometry, backward);
  const double all_keys = real(geometry.keys()), queries = real(blocking.queries), width = real(shape.head_width);
  const double keys =
      geometry.form.query_offset ? all_keys : std::min(geometry.mean_keys_seen() + queries / 2, all_keys);
  const double narrow = real(size_of(shape.type)), wide = real(size_of(DType::f32));
  const double samples = real(blocking.samples), scores = samples * queries * keys;
  const auto product = [&](double score_bytes, double key_bytes) {
    const double bytes = scores * score_bytes + samples * width * (keys * key_bytes + queries * narrow);
    return std::max(dense_seconds(2 * scores * width, bytes, shape.type, processor),
                    bytes / processor.memory_bandwidth);
  };
  const double softmax = scores * (2 * wide + (backward ? 2 : 1) * narrow) / processor.memory_bandwidth;
  double work = product(wide, narrow) + softmax + product(narrow, narrow);
  // The probabilities' gradients, and the keys' and values', which are added to their sums.
  if (backward) work += product(wide, narrow) + 2 * product(narrow, 2 * wide);
  const double blocks = real(shape.heads) * real(shape.samples) / samples * real(shape.sequence) / queries;
  return blocks * ((backward ? 6 : 3) * processor.launch_seconds + work / blocked_efficiency);
}

template <class K>
double attention_kernel_seconds(const K& kernel, double operations, const Processor& processor) {
  constexpr bool backward = std::is_same_v<K, AttentionBackward>;
  const double efficiency = backward ? processor.attention_backward_efficiency : processor.attention_efficiency;
  const double fused = attention_seconds(operations, kernel.shape, efficiency, processor);
  const AttentionGeometry geometry = kernel.geometry();
  if (processor.kind == DeviceKind::cpu) return fused;
  if (is_fusible(geometry) && !(backward && lacks_fused_workspace(geometry, kernel.workspace.bytes))) return fused;
  return std::max(fused, blocked_seconds(geometry, backward, processor));
}

// On a GPU, each chunk takes three launches, and each matrix of the workspace passes through memory about four times.
double delta_rule_seconds(const DeltaShape& shape, bool backward, double operations, const Processor& processor) {
  const double products = operations / processor.fp32_rate / delta_rule_efficiency;
  if (processor.kind == DeviceKind::cpu) return products;
  const DeltaLayout layout = DeltaLayout::on_gpu(shape, backward);
  const double blocks = real(shape.chunks()) / real(layout.chunks);
  return products + (3 * real(shape.chunks()) + (backward ? 27 : 11) * std::ceil(blocks)) * processor.launch_seconds +
         4 * blocks * real(layout.floats * size_of(DType::f32)) / processor.memory_bandwidth;
}

// Channels are padded to whole vectors, and the images are copied into another layout.
double convolution_seconds(WindowShape shape, const Processor& processor) {
  const bool on_cpu = processor.kind == DeviceKind::cpu;
  const bool by_winograd = on_cpu && cpu::WinogradLayout::of(shape, cpu::ConvolutionLayout::Kind::forward, 1);
  const int64_t lanes = on_cpu ? 16 : 8;
  shape.channels = round_up(shape.channels, lanes / 4);
  shape.out_channels = round_up(shape.out_channels, lanes);
  const int64_t bytes = 2 * (shape.x().bytes() + shape.y().bytes()) + shape.weights() * size_of(shape.type);
  return dense_seconds(shape.operations() / (by_winograd ? winograd_gain : 1), real(bytes), shape.type, processor);
}

// cuDNN cannot add bf16 products to an fp32 gradient, so a GPU widens both images and multiplies them as TF32, at half
// of the rate. oneDNN can.
double weight_gradient_seconds(WindowShape shape, const Processor& processor) {
  if (processor.kind == DeviceKind::cpu || !is_bf16(shape.type)) return convolution_seconds(shape, processor);
  const int64_t narrow_bytes = shape.x().bytes() + shape.y().bytes();
  shape.type = DType::f32;
  const double widening = real(narrow_bytes + shape.x().bytes() + shape.y().bytes()) / processor.memory_bandwidth;
  Processor in_tf32 = processor;
  in_tf32.fp32_rate = processor.bf16_rate / 2;
  return 2 * processor.launch_seconds + widening + convolution_seconds(shape, in_tf32);
}

// Each expert's last tile is half empty, on average.
double grouped_seconds(const GroupedMatmul& k, const KernelWork& work, const Processor& processor) {
  const Traffic traffic = work.traffic.value_or(Traffic{});
  const double bytes = traffic.read + traffic.written + traffic.updated;
  if (processor.kind == DeviceKind::cpu) return dense_seconds(work.matmul_operations, bytes, k.type, processor);
  const double half_tile = k.result == GroupedMatmul::Result::weight ? 16 : 64;
  const double padded =
      work.matmul_operations * (1 + half_tile * real(k.dispatch.experts) / real(k.dispatch.usual_rows));
  return dense_seconds(padded / (is_bf16(k.type) ? grouped_efficiency : plain_grouped_efficiency), bytes, k.type,
                       processor);
}

double fp8_seconds(const Fp8Matmul& k, const Processor& processor) {
  const double operations = k.work().matmul_operations, factor_elements = real((k.m + k.n) * k.k);
  if (processor.fp8_rate > 0)
    return operations / processor.fp8_rate / (k.b_scales == Fp8Scales::tensor ? 1 : block_scale_efficiency);
  const Ref any{.slot = 0};
  return 3 * factor_elements / processor.memory_bandwidth +
         dense_seconds(operations, operand_bytes(k.widened(any, any)), DType::bf16, processor);
}

double matmul_seconds(const Kernel& kernel, const KernelWork& work, const Processor& processor) {
  const double operations = work.matmul_operations;
  if (operations == 0) return 0;
  const Overloaded seconds{
      [&](const Attention& k) { return attention_kernel_seconds(k, operations, processor); },
      [&](const AttentionBackward& k) { return attention_kernel_seconds(k, operations, processor); },
      [&](const ConvolutionWeightGradient& k) { return weight_gradient_seconds(k.shape, processor); },
      [&](const DeltaRule& k) { return delta_rule_seconds(k.in.shape, false, operations, processor); },
      [&](const DeltaRuleBackward& k) { return delta_rule_seconds(k.in.shape, true, operations, processor); },
      [&](const GroupedMatmul& k) { return grouped_seconds(k, work, processor); },
      [&](const Fp8Matmul& k) { return fp8_seconds(k, processor); },
      [&]<class K>(const K& k) {
        if constexpr (Windowed<K>) return convolution_seconds(k.shape, processor);
        return dense_seconds(operations, operand_bytes(kernel), work.matmul_type, processor);
      }};
  return std::visit(seconds, kernel);
}

double traffic_seconds(const Kernel& kernel, const KernelWork& work, const Processor& processor) {
  const Traffic traffic = traffic_of(kernel);
  double bytes = traffic.read + traffic.written + 2 * traffic.updated;
  if (processor.cache_bandwidth == 0) return bytes / processor.memory_bandwidth;
  // A cache fetches what is about to be written, unless the kernel has just read it.
  if (const auto pair = in_place_pair(kernel); !pair || pair->first != pair->second) bytes += traffic.written;
  const double cached = work.never_cached ? 0 : processor.cache_bytes / (processor.cache_bytes + bytes);
  return bytes * (cached / processor.cache_bandwidth + (1 - cached) / processor.memory_bandwidth);
}

}  // namespace

double operand_bytes(const Kernel& kernel) {
  const Traffic traffic = traffic_of(kernel);
  return traffic.read + traffic.written + traffic.updated;
}

double traffic_bytes(const Kernel& kernel) { return operand_bytes(kernel) + traffic_of(kernel).updated; }

bool runs_blocked(const Kernel& kernel, const Target& target) {
  const auto* backward = std::get_if<AttentionBackward>(&kernel);
  if (target.kind != DeviceKind::cuda || backward == nullptr || !is_fusible(backward->geometry())) return false;
  return lacks_fused_workspace(backward->geometry(), workspace_grant(kernel, target));
}

double kernel_seconds(const Kernel& kernel, const Processor& processor) {
  const KernelWork work = work_of(kernel);
  // A core overlaps its arithmetic with its waits for memory only in part.
  const double streaming = std::hypot(traffic_seconds(kernel, work, processor),
                                      processor.vector_rate > 0 ? work.vector_operations / processor.vector_rate : 0);
  return processor.launch_seconds + std::max(matmul_seconds(kernel, work, processor), streaming);
}

}  // namespace tessera
