#include "trial.hpp"

#include <algorithm>

#include "launcher.hpp"

namespace tessera::cuda {
namespace {

constexpr const char* trying = "trying a kernel";
constexpr int rounds = 3;
constexpr int repeats = 3;

}  // namespace

Trial::Way Trial::never_refused(const std::function<void()>& queue) {
  return [queue] {
    queue();
    return true;
  };
}

Trial::Trial(const Kernel& kernel, cudaStream_t stream, std::function<void()> fill_saved)
    : operands_(operands_of(kernel)), stream_(stream), fill_saved_(std::move(fill_saved)) {
  Kernel own = kernel;
  workspace_ = *workspace_of(own);
  fill(true);
}

// Zeros would be a poor test of speed too: they draw less power, and power is what limits a large GEMM. The outputs
// get noise so that an element which is left alone shows.
void Trial::fill(bool inputs_too) const {
  uint64_t key = 0;
  for (const Operand& operand : operands_) {
    ++key;
    if (inputs_too || operand.access != Access::read)
      fill_with_noise(operand.ref.address, operand.elements, key, stream_);
  }
  if (inputs_too && fill_saved_) fill_saved_();
}

std::optional<Digest> Trial::result_of(const Way& way) const {
  fill(false);
  if (!way()) return std::nullopt;
  const auto on_device =
      std::span(workspace_.memory.as<uint32_t>(), workspace_.bytes / sizeof(uint32_t)).last(digest_lanes);
  Digest all;
  for (const Operand& operand : operands_) {
    if (operand.access == Access::read || operand.elements.content != Content::real) continue;
    queue_digest(operand.ref.address, operand.bytes, on_device, stream_);
    all.resize(all.size() + digest_lanes);
    check(cudaMemcpyAsync(&all[all.size() - digest_lanes], on_device.data(), on_device.size_bytes(),
                          cudaMemcpyDeviceToHost, stream_),
          trying);
    check(cudaStreamSynchronize(stream_), trying);
  }
  return all;
}

// They take turns, because the GPU's clock slows as it heats up.
std::vector<float> Trial::times_of(const std::vector<Way>& ways) const {
  std::vector<OwnedEvent> marks;
  const auto take_turn = [&](size_t turn) {
    for (int time = 0; time < repeats; ++time) ways[turn % ways.size()]();
    check(cudaEventRecord(marks.emplace_back(make_event(cudaEventDefault)).get(), stream_), trying);
  };
  for (const Way& warm_up : ways) warm_up();
  take_turn(0);
  for (size_t turn = 0; turn < rounds * ways.size(); ++turn) take_turn(turn);
  check(cudaStreamSynchronize(stream_), trying);
  std::vector<float> totals(ways.size());
  for (size_t turn = 0; turn + 1 < marks.size(); ++turn) {
    float elapsed = 0;
    check(cudaEventElapsedTime(&elapsed, marks[turn].get(), marks[turn + 1].get()), trying);
    totals[turn % totals.size()] += elapsed / (rounds * repeats);
  }
  return totals;
}

std::optional<int> Trial::fastest(const std::vector<Way>& ways, bool same_bits) const {
  std::vector<std::optional<Digest>> results(ways.size());
  std::ranges::transform(ways, results.begin(), [&](const Way& way) { return result_of(way); });
  const std::vector<int> admitted = admitted_algorithms(results, same_bits);
  if (admitted.empty()) return std::nullopt;
  std::vector<Way> contestants(admitted.size());
  std::ranges::transform(admitted, contestants.begin(), [&](int way) { return ways[way]; });
  const std::vector<float> times = times_of(contestants);
  return admitted[std::ranges::min_element(times) - times.begin()];
}

}  // namespace tessera::cuda
