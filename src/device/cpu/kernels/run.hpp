#pragma once

#include "tessera/kernels/kernel.hpp"

namespace tessera::cpu {

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wnon-template-friend"
#endif

// Declares `run` for any kernel. Its family's file defines that overload, or the program fails to link.
template <class K>
struct Declared : K {
  friend void run(const K& k);
};

// Runs to its end on the calling thread's OpenMP team, whose size is the one that the workspace was granted for.
// Poolings have no `run`: onednn/windows.cpp chooses their code.
template <class K>
void run_kernel(const K& k) {
  run(Declared<K>{k});
}

// Whether the matmul runs with AVX512-BF16. Other bf16 factors are widened.
bool takes_pairs(const kernels::Matmul& k);

}  // namespace tessera::cpu
