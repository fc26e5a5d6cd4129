#include "gemm_tuner.hpp"

#include <algorithm>
#include <vector>

#include "../launcher.hpp"
#include "gemm_admission.hpp"

namespace tessera::cuda {
namespace {

constexpr int rounds = 3;
constexpr int repeats = 3;
// Far beyond the noise of a timing, so that one model of card always makes the same choice.
constexpr float clearly_slower = 1.1F;

// In milliseconds. They take turns, because the GPU's clock slows as it heats up.
std::vector<float> times_of(const std::vector<std::function<void()>>& contestants, cudaStream_t stream) {
  std::vector<OwnedEvent> marks;
  const auto take_turn = [&](size_t turn) {
    for (int time = 0; time < repeats; ++time) contestants[turn % contestants.size()]();
    check(cudaEventRecord(marks.emplace_back(make_event(cudaEventDefault)).get(), stream), "timing a product");
  };
  for (const std::function<void()>& warm_up : contestants) warm_up();
  take_turn(0);
  for (size_t turn = 0; turn < rounds * contestants.size(); ++turn) take_turn(turn);
  check(cudaStreamSynchronize(stream), "timing a product");
  std::vector<float> totals(contestants.size());
  for (size_t turn = 0; turn + 1 < marks.size(); ++turn) {
    float elapsed = 0;
    check(cudaEventElapsedTime(&elapsed, marks[turn].get(), marks[turn + 1].get()), "timing a product");
    totals[turn % totals.size()] += elapsed;
  }
  return totals;
}

class Trial {
 public:
  // Zeros would be a poor test of speed too: they draw less power, and power is what limits a large GEMM.
  Trial(Blas& blas, const Kernel& kernel, const Gemm& gemm, cudaStream_t stream)
      : blas_(blas), gemm_(gemm), stream_(stream) {
    uint64_t key = 0;
    for (const Operand& operand : operands_of(kernel)) {
      if (operand.ref.address == gemm.c.data) result_ = operand;
      if (operand.access == Access::read) fill_with_noise(operand.ref.address, operand.elements, ++key, stream);
    }
  }

  // Missing if cuBLASLt refuses to run the algorithm.
  std::optional<Digest> result_digest(int algorithm) const {
    if (gemm_.accumulate) fill_with_noise(gemm_.c.data, result_.elements, 0, stream_);
    if (!blas_.try_algorithm(gemm_, algorithm, stream_)) return std::nullopt;
    const std::span on_device(static_cast<uint32_t*>(gemm_.workspace), digest_lanes);
    queue_digest(gemm_.c.data, result_.bytes, on_device, stream_);
    Digest digest(digest_lanes);
    check(cudaMemcpyAsync(digest.data(), on_device.data(), on_device.size_bytes(), cudaMemcpyDeviceToHost, stream_),
          "trying a product");
    check(cudaStreamSynchronize(stream_), "trying a product");
    return digest;
  }

 private:
  Blas& blas_;
  Gemm gemm_;
  cudaStream_t stream_;
  Operand result_{};
};

}  // namespace

void GemmTuner::tune(const Kernel& kernel, const Gemm& gemm, cudaStream_t stream) {
  if (!may_tune(gemm, deterministic_) || blas_.algorithms(gemm) < 2 || !tuned_.insert(layout_of(gemm)).second) return;

  const Trial trial(blas_, kernel, gemm, stream);
  std::vector<std::optional<Digest>> results(blas_.algorithms(gemm));
  for (int algorithm = 0; algorithm < std::ssize(results); ++algorithm)
    results[algorithm] = trial.result_digest(algorithm);
  const std::vector<int> admitted = admitted_algorithms(results, deterministic_);
  if (admitted.empty()) return;  // The GEMM's first launch then reports the library's reason.
  std::vector<std::function<void()>> contestants;
  contestants.reserve(admitted.size());
  for (const int algorithm : admitted)
    contestants.emplace_back([&, algorithm] { blas_.try_algorithm(gemm, algorithm, stream); });
  const std::vector<float> times = times_of(contestants, stream);
  blas_.choose(gemm, admitted[std::ranges::min_element(times) - times.begin()]);
}

void GemmTuner::time_epilogue(const kernels::Matmul& kernel, cudaStream_t stream, const Launch& launch) {
  const Gemm gemm = gemm_of(kernel);
  if (!may_tune(gemm, true) || blas_.algorithms(gemm) == 0) return;
  const kernels::Matmul plain = kernel.without_epilogue();
  tune(plain, gemm_of(plain), stream);
  const auto apart = [&] {
    launch(plain);
    kernel.run_epilogue(launch);
  };
  const std::vector<float> times = times_of({[&] { launch(kernel); }, apart}, stream);
  if (times[0] > clearly_slower * times[1]) slow_paths_.insert(blas_.path_of(gemm));
}

}  // namespace tessera::cuda
