#include "processor_rates.hpp"

#include <algorithm>
#include <map>

#include "tessera/core/units.hpp"
#include "tessera/machine/kernel_time.hpp"
#include "tessera/selftest/check_cases.hpp"

namespace tessera {
namespace {

enum Subject : uint8_t {
  launch,
  team,
  memory,
  cache,
  vectors,
  thin_layer,
  fp32_layer,
  bf16_layer,
  fp8_layer,
  attention,
  its_gradient
};

constexpr int64_t most_threads = 32;  // The probes grow with the threads up to this many.
// For each thread: more than a core's own cache, and less than its share of the last level.
constexpr int64_t cached_bytes = 2 * MiB;
// A team that shares one core with another process takes about twice as long. More than this comes from stalls.
constexpr double stalled_slowdown = 2.5;

Subject large_layer(DType type) { return is_bf16(type) ? bf16_layer : fp32_layer; }

Kernel addition(int64_t bytes) {
  return check::with_operands(
      kernels::Add{.count = bytes / size_of(DType::f32), .type = DType::f32, .b_type = DType::f32});
}

Kernel gelu(int64_t bytes) {
  return check::with_operands(kernels::Activate{
      .function = kernels::ActivationFunction::gelu_tanh, .count = bytes / size_of(DType::f32), .type = DType::f32});
}

double matmul_operations(const Kernel& kernel) { return work_of(kernel).matmul_operations; }
double vector_operations(const Kernel& kernel) { return work_of(kernel).vector_operations; }

// Subtracts a part of a time, but leaves at least a quarter, since both are noisy.
double less(double seconds, double part) { return std::max(seconds - part, seconds / 4); }

class ProbeList {
 public:
  ProbeList(const RateMeter& meter, DType precision)
      : block_bytes_(meter.block_bytes()),
        threads_(std::min<int64_t>(meter.device().target().threads, most_threads)),
        on_cpu_(meter.device().target().kind == DeviceKind::cpu) {
    probes[launch] = {{addition(256)}, 0};
    probes[memory] = {{addition(block_bytes_ / 3 / MiB * MiB)}};
    probes[thin_layer] = on_cpu_ ? layer(64, 512, 512 * threads_, precision) : layer(32768, 768, 768, precision);
    for (const DType type : {DType::f32, DType::bf16}) {
      // A CPU's attention is in fp32 whatever the precision.
      if (!meter.is_thorough() && type != precision && (!on_cpu_ || type != DType::f32)) continue;
      const int64_t width = meter.is_thorough() ? 640 : 384;
      probes[large_layer(type)] = on_cpu_ ? layer(width * threads_, width, width, type) : layer(8192, 4096, 4096, type);
    }
    if (!on_cpu_ && probes.contains(bf16_layer)) {
      const auto& wide = std::get<kernels::Matmul>(probes[bf16_layer].kernels.front());
      probes[fp8_layer] = {check::fp8_matmuls(wide.m, wide.k, wide.n, true)};
    }
    // Building a GPU's fused attention takes seconds.
    if (on_cpu_ || meter.is_thorough()) add_attention();
    if (!on_cpu_) return;
    const int64_t half = std::min(threads_ * cached_bytes / 2, block_bytes_ / 4), small = 64 * KiB * threads_;
    probes[cache] = {{addition(half), addition(half), addition(half)}, half};
    if (threads_ > 1) probes[team] = {{addition(64 * KiB)}, 0, true};  // The least that wakes all threads.
    probes[vectors] = {{gelu(small)}, small};
  }

  std::map<Subject, Probe> probes;

 private:
  Probe layer(int64_t tokens, int64_t inputs, int64_t outputs, DType type) const {
    while (std::max({tokens * inputs, tokens * outputs, inputs * outputs}) * size_of(DType::f32) > block_bytes_) {
      for (int64_t* side : {&tokens, &inputs, &outputs}) *side /= 2;
    }
    return {{check::forward_matmul(tokens, inputs, outputs, type),
             check::input_gradient_matmul(tokens, inputs, outputs, type),
             check::weight_gradient_matmul(tokens, inputs, outputs, type)}};
  }

  void add_attention() {
    kernels::AttentionShape shape = on_cpu_ ? kernels::AttentionShape{threads_, 256, 2, 2, 64, DType::f32}
                                            : kernels::AttentionShape{32, 1024, 12, 12, 64, DType::bf16};
    while (shape.qkv().bytes() > block_bytes_) shape.samples /= 2;
    probes[attention] = {{check::attentions(shape).front()}};
    probes[its_gradient] = {{check::attentions(shape).back()}};
  }

  int64_t block_bytes_, threads_;
  bool on_cpu_;
};

// One probe's kernels, without their launches.
struct Reading {
  std::vector<Kernel> kernels;
  double seconds = 0;

  double total(double (*figure)(const Kernel&)) const {
    double sum = 0;
    for (const Kernel& kernel : kernels) sum += figure(kernel);
    return sum;
  }
  double rate(double (*figure)(const Kernel&)) const { return total(figure) / seconds; }
};

// Solves time = operations / rate + bytes / bandwidth for the large layer and the thin one. 0 if they are equally fast.
double operand_bandwidth_of(const Reading& large, const Reading& thin) {
  const double per_byte = (1 / thin.rate(matmul_operations) - 1 / large.rate(matmul_operations)) /
                          (thin.total(operand_bytes) / thin.total(matmul_operations) -
                           large.total(operand_bytes) / large.total(matmul_operations));
  return per_byte > 0 ? std::max(1 / per_byte, 2 * large.rate(operand_bytes)) : 0;
}

double matmul_rate_of(const Reading& large, double operand_bandwidth) {
  const double moving = operand_bandwidth > 0 ? large.total(operand_bytes) / operand_bandwidth : 0;
  return large.total(matmul_operations) / less(large.seconds, moving);
}

double efficiency_of(const Reading& reading, Processor ideal) {
  ideal.attention_efficiency = ideal.attention_backward_efficiency = 1;
  ideal.launch_seconds = 0;
  return std::clamp(kernel_seconds(reading.kernels.front(), ideal) / reading.seconds, 1e-3, 1.0);
}

}  // namespace

DeviceRates measure_device(RateMeter& meter, DType precision, const Processor& typical) {
  const std::map<Subject, Probe> probes = ProbeList(meter, precision).probes;
  std::vector<Probe> listed;
  listed.reserve(probes.size());
  for (const auto& [subject, probe] : probes) listed.push_back(probe);
  const std::vector<double> times = meter.probe_seconds(listed);

  Processor found = typical;
  found.launch_seconds = times.at(launch);
  std::map<Subject, Reading> readings;
  for (const auto& [subject, probe] : probes) {
    const double launches = static_cast<double>(probe.kernels.size()) * found.launch_seconds;
    readings.emplace(subject, Reading{probe.kernels, less(times[readings.size()], launches)});
  }
  found.memory_bandwidth = readings[memory].rate(traffic_bytes);
  found.operand_bandwidth = operand_bandwidth_of(readings[large_layer(precision)], readings[thin_layer]);
  if (readings.contains(fp32_layer)) found.fp32_rate = matmul_rate_of(readings[fp32_layer], found.operand_bandwidth);
  if (readings.contains(bf16_layer)) found.bf16_rate = matmul_rate_of(readings[bf16_layer], found.operand_bandwidth);
  if (readings.contains(fp8_layer)) found.fp8_rate = readings[fp8_layer].rate(matmul_operations);
  if (readings.contains(attention)) {
    found.attention_efficiency = efficiency_of(readings[attention], found);
    found.attention_backward_efficiency = efficiency_of(readings[its_gradient], found);
  }
  if (readings.contains(cache)) {
    found.cache_bytes = 2 * static_cast<double>(probes.at(cache).reach.value_or(0));
    found.cache_bandwidth = std::max(readings[cache].rate(traffic_bytes), found.memory_bandwidth);
    found.vector_rate = readings[vectors].rate(vector_operations);
  }
  if (!readings.contains(team)) return {found};
  if (readings[team].seconds < stalled_meeting_seconds && meter.slowdown() < stalled_slowdown) return {found};
  Processor halved = typical;
  for (double Processor::*rate : {&Processor::fp32_rate, &Processor::bf16_rate, &Processor::memory_bandwidth,
                                  &Processor::operand_bandwidth, &Processor::vector_rate})
    halved.*rate = rate_despite_stalls(found.*rate, typical.*rate);
  halved.launch_seconds = found.launch_seconds;
  return {halved, true};
}

double measure_host_bandwidth(RateMeter& meter) {
  const Kernel add = addition(meter.block_bytes() / 3 / MiB * MiB);
  return traffic_bytes(add) / meter.probe_seconds({{{add}}}, Pool::host).front();
}

}  // namespace tessera
