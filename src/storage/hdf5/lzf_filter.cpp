#include "lzf_filter.hpp"

#include <hdf5.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "tessera/storage/hdf5.hpp"

namespace tessera::hdf5 {
namespace {

// A stream is a series of runs. Each is bytes as they are, or repeats earlier output. Without `out`, this only
// measures. Missing if the stream is damaged.
std::optional<size_t> expand_lzf(std::span<const uint8_t> in, uint8_t* out) {
  size_t read = 0, written = 0;
  while (read < in.size()) {
    const size_t control = in[read++];
    size_t length = control >> 5;
    const size_t following = length == 0 ? control + 1 : length == 7 ? 2 : 1;
    if (following > in.size() - read) return std::nullopt;
    if (length == 0) {
      if (out != nullptr) std::copy_n(&in[read], following, out + written);
      read += following;
      written += following;
      continue;
    }
    length += 2 + (length == 7 ? in[read++] : 0);
    const size_t distance = (control & 31) * 256 + in[read++] + 1;
    if (distance > written) return std::nullopt;
    // Byte by byte, since a run may overlap its own source.
    for (size_t at = written; out != nullptr && at < written + length; ++at) out[at] = out[at - distance];
    written += length;
  }
  return written;
}

// Returns 0 for a failure. h5py's third parameter is a chunk's size.
size_t lzf_filter(unsigned flags, size_t count, const unsigned parameters[], size_t bytes, size_t* room,
                  void** buffer) {
  if ((flags & H5Z_FLAG_REVERSE) == 0) return 0;
  const std::span in(static_cast<const uint8_t*>(*buffer), bytes);
  const size_t size = expand_lzf(in, nullptr).value_or(0);
  if (size == 0 || (count > 2 && size < parameters[2])) return 0;
  void* expanded = H5allocate_memory(size, false);
  if (expanded == nullptr) return 0;
  expand_lzf(in, static_cast<uint8_t*>(expanded));
  H5free_memory(std::exchange(*buffer, expanded));
  *room = size;
  return size;
}

}  // namespace

void register_lzf_filter() {
  static const H5Z_class2_t lzf = {H5Z_CLASS_T_VERS, 32000, 0, 1, "lzf", nullptr, nullptr, lzf_filter};
  static const herr_t status = H5Zregister(&lzf);
  check(status, "registering the lzf filter");
}

}  // namespace tessera::hdf5
