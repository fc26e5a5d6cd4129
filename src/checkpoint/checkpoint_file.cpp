#include "checkpoint_file.hpp"

#include <chrono>
#include <thread>

namespace tessera {

void await(const std::filesystem::path& file) {
  using namespace std::chrono_literals;
  constexpr auto patience = 60s;
  std::error_code error;
  for (auto waited = 0ms; !std::filesystem::exists(file, error); waited += 100ms) {
    if (waited > patience)
      fail("{}: not every rank can see this file; use a file system that all share", file.string());
    std::this_thread::sleep_for(100ms);
  }
}

std::vector<StoredTensor> tensors_with(const std::string& slot, const StateShards& state) {
  std::vector<StoredTensor> found;
  for (size_t tensor = 0; tensor < state.tensors().size(); ++tensor) {
    if (state.has(tensor, slot)) found.push_back(state.tensors()[tensor]);
  }
  return found;
}

}  // namespace tessera
