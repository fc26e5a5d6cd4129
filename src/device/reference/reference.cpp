#include "run.hpp"

namespace tessera {

void run_reference(const Kernel& kernel) {
  std::visit([]<class K>(const K& k) { run(reference::Declared<K>{k}); }, kernel);
}

}  // namespace tessera
