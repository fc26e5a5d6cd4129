#include "../checks.hpp"

namespace tessera::check {

using namespace kernels;

Kernels mode_mixings(int64_t samples, int64_t in, int64_t out, int64_t modes) {
  Kernels list;
  for (const auto result : {MixModes::Result::y, MixModes::Result::x, MixModes::Result::weight})
    list.emplace_back(with_operands(MixModes{samples, in, out, modes, result}));
  return list;
}

namespace {

void add_mode_mixings(Cases& cases) {
  for (const Kernels& list : {mode_mixings(1, 1, 1, 1), mode_mixings(5, 3, 7, 16), mode_mixings(4, 9, 6, 45)})
    add(cases, list);
  add_unaligned(cases, mode_mixings(2, 4, 4, 32));
}

}  // namespace

Checks<MixModes> checks(const MixModes&) { return {.add_cases = add_mode_mixings}; }

}  // namespace tessera::check
