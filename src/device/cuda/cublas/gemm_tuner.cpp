#include "gemm_tuner.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include "../launcher.hpp"
#include "gemm_admission.hpp"

namespace tessera::cuda {
namespace {

constexpr int rounds = 3;
constexpr int repeats = 3;

class Trial {
 public:
  // Zeros would be a poor test of speed too: they draw less power, and power is what limits a large GEMM.
  Trial(Blas& blas, const kernels::Matmul& kernel, cudaStream_t stream)
      : blas_(blas), k_(kernel), gemm_(gemm_of(kernel)), stream_(stream) {
    fill_with_noise(k_.a.address, k_.in_type, k_.stored_a().extent(), 1, stream);
    fill_with_noise(k_.b.address, k_.in_type, k_.stored_b().extent(), 2, stream);
    if (k_.bias) fill_with_noise(k_.bias.address, k_.out_type, k_.n, 3, stream);
  }

  // Missing if cuBLASLt refuses to run the algorithm.
  std::optional<Digest> result_digest(int algorithm) const {
    if (k_.accumulate) fill_with_noise(k_.c.address, k_.out_type, k_.stored_c().extent(), 4, stream_);
    if (!blas_.try_algorithm(gemm_, algorithm, stream_)) return std::nullopt;
    const std::span on_device(k_.workspace.memory.as<uint32_t>(), digest_lanes);
    queue_digest(k_.c.address, k_.stored_c().extent() * size_of(k_.out_type), on_device, stream_);
    Digest digest(digest_lanes);
    check(cudaMemcpyAsync(digest.data(), on_device.data(), on_device.size_bytes(), cudaMemcpyDeviceToHost, stream_),
          "trying a product");
    check(cudaStreamSynchronize(stream_), "trying a product");
    return digest;
  }

  // The algorithms take turns, because the GPU's clock slows as it heats up.
  std::map<int, float> milliseconds(const std::vector<int>& algorithms) const {
    std::vector<OwnedEvent> marks;
    const auto mark = [&] {
      check(cudaEventRecord(marks.emplace_back(make_event(cudaEventDefault)).get(), stream_), "timing a product");
    };
    const size_t turns = rounds * algorithms.size();
    run(algorithms.front(), repeats);
    mark();
    for (size_t turn = 0; turn < turns; ++turn) {
      run(algorithms[turn % algorithms.size()], repeats);
      mark();
    }
    check(cudaStreamSynchronize(stream_), "timing a product");
    std::map<int, float> total;
    for (size_t turn = 0; turn < turns; ++turn) {
      float elapsed = 0;
      check(cudaEventElapsedTime(&elapsed, marks[turn].get(), marks[turn + 1].get()), "timing a product");
      total[algorithms[turn % algorithms.size()]] += elapsed;
    }
    return total;
  }

 private:
  void run(int algorithm, int times) const {
    blas_.choose(gemm_, algorithm);
    for (int time = 0; time < times; ++time) blas_.multiply(gemm_, stream_);
  }

  Blas& blas_;
  kernels::Matmul k_;
  Gemm gemm_;
  cudaStream_t stream_;
};

}  // namespace

void GemmTuner::tune(const kernels::Matmul& kernel, cudaStream_t stream) {
  const Gemm gemm = gemm_of(kernel);
  if (!may_tune(kernel, deterministic_) || blas_.algorithms(gemm) < 2 || !tuned_.insert(layout_of(gemm)).second) return;

  const Trial trial(blas_, kernel, stream);
  std::vector<std::optional<Digest>> results(blas_.algorithms(gemm));
  for (int algorithm = 0; algorithm < std::ssize(results); ++algorithm)
    results[algorithm] = trial.result_digest(algorithm);
  const std::vector<int> admitted = admitted_algorithms(results, deterministic_);
  if (admitted.empty()) return;  // The GEMM's first launch then reports the library's reason.
  const std::map<int, float> times = trial.milliseconds(admitted);
  blas_.choose(gemm, std::ranges::min(admitted, {}, [&](int algorithm) { return times.at(algorithm); }));
}

}  // namespace tessera::cuda
