#include <cuda_fp8.h>

#include <cmath>

#include "catch.hpp"
#include "tessera/kernels/fp8_scalar.hpp"

using namespace tessera;

TEST_CASE("Rounding to 8 bits equals NVIDIA's for every bf16 value, and just beside each", "[cuda]") {
  int differences = 0;
  for (uint32_t high = 0; high < 1U << 16; ++high) {
    for (const uint32_t low : {0U, 1U, 0xffffU}) {
      const auto x = same_bits<float>(high << 16 | low);
      // A NaN's sign means nothing.
      const int compared = std::isnan(x) ? 0x7f : 0xff;
      differences += ((scalar::to_e4m3(x) ^ __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3)) & compared) != 0;
    }
  }
  CHECK(differences == 0);
}

TEST_CASE("Widening from 8 bits equals NVIDIA's", "[cuda]") {
  for (int code = 0; code < 256; ++code) {
    __nv_fp8_e4m3 theirs;
    theirs.__x = static_cast<uint8_t>(code);
    const float ours = scalar::from_e4m3(theirs.__x), expected = static_cast<float>(theirs);
    CAPTURE(code);
    CHECK((std::isnan(expected) ? std::isnan(ours) : same_bits<uint32_t>(ours) == same_bits<uint32_t>(expected)));
  }
}
