#pragma once

#include <cstdint>
#include <filesystem>

namespace tessera {

// On Lustre, spreads new files of about `file_bytes` in this folder over many storage targets. It leaves a layout that
// the folder has inherited, if that is as wide, progressive or in a pool. Other file systems ignore it.
void stripe_widely(const std::filesystem::path& folder, int64_t file_bytes, int64_t stripe_bytes);

}  // namespace tessera
