#pragma once

#include <list>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "../runtime.hpp"
#include "window_call.hpp"

namespace tessera::cuda {

// cuDNN's convolution and pooling, with one set of descriptors and one algorithm for each shape.
class CudnnWindows {
 public:
  explicit CudnnWindows(bool deterministic);
  ~CudnnWindows();

  // False, with nothing queued, if cuDNN has no admitted algorithm for it that fits its workspace.
  bool run(const WindowCall& call, cudaStream_t stream);
  // How often that has happened.
  int64_t refusals() const { return refusals_; }
  // As Device's, for the last call.
  std::string last_path() const;
  void avoid(const std::set<std::string>& paths);

 private:
  class Described;

  bool deterministic_;
  std::list<Described> known_;
  int64_t refusals_ = 0;
  std::set<std::string> avoided_;
  std::optional<std::pair<WindowWork, int>> last_;  // With the algorithm.
};

}  // namespace tessera::cuda
