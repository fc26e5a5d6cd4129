#include "run.hpp"

namespace tessera {

void run_reference(const Kernel& kernel) {
  std::visit([](const auto& k) { reference::run(k); }, kernel);
}

}  // namespace tessera
