#pragma once

#include <cstdint>
#include <string>

namespace tessera {

inline constexpr int64_t KiB = int64_t{1} << 10;
inline constexpr int64_t MiB = int64_t{1} << 20;
inline constexpr int64_t GiB = int64_t{1} << 30;

std::string format_bytes(int64_t bytes);      // 1.50 GiB
std::string format_count(double count);       // 124M
std::string format_duration(double seconds);  // 1h05m

// With so many decimals, or as many significant digits if it is below 0.1.
std::string format_loss(double loss, int digits = 4);

}  // namespace tessera
