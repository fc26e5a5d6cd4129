#include "gemm_tuner.hpp"

namespace tessera::cuda {
namespace {

// Beyond the noise of a timing, so that one model of card seldom makes another choice.
constexpr float clearly_slower = 1.05F;

}  // namespace

void GemmTuner::tune(const Kernel& kernel, const Gemm& gemm, cudaStream_t stream,
                     const std::function<void()>& fill_saved) {
  if (!may_tune(gemm, deterministic_) || blas_.algorithms(gemm) < 2 || !tuned_.insert(layout_of(gemm)).second) return;
  std::vector<Trial::Way> ways(blas_.algorithms(gemm));
  for (int algorithm = 0; algorithm < std::ssize(ways); ++algorithm)
    ways[algorithm] = [&, algorithm] { return blas_.try_algorithm(gemm, algorithm, stream); };
  // If none runs, the GEMM's first launch reports the library's reason.
  blas_.choose(gemm, Trial(kernel, stream, fill_saved).fastest(ways, deterministic_).value_or(0));
}

void GemmTuner::time_epilogue(const kernels::FusedMatmul& kernel, cudaStream_t stream, const Launch& launch) {
  const Gemm gemm = gemm_of(kernel);
  if (!may_tune(gemm, true) || blas_.algorithms(gemm) == 0 || !timed_.insert(layout_of(gemm)).second) return;
  tune(kernel.product(), gemm_of(kernel.product()), stream);
  const std::vector<float> times =
      Trial(kernel, stream).times_of({Trial::never_refused([&] { launch(kernel); }), Trial::never_refused([&] {
                                        kernel.run_apart(launch);
                                      })});
  if (times[0] > clearly_slower * times[1]) slow_paths_.insert(blas_.path_of(gemm));
}

}  // namespace tessera::cuda
