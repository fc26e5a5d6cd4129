#include "tessera/storage/striping.hpp"

#include <sys/xattr.h>

#include <algorithm>
#include <cerrno>

#include "tessera/core/units.hpp"

namespace tessera {
namespace {

// Lustre's lov_user_md_v1, which is the value of the attribute. The other kinds of layout are longer.
struct LustreLayout {
  uint32_t magic = 0x0BD10BD0;
  uint32_t pattern = 1;  // RAID 0.
  uint64_t object[2] = {};
  uint32_t stripe_bytes = 0;
  uint16_t stripes = 0;            // 65535 stands for all targets.
  uint16_t first_target = 0xffff;  // Any.
};
static_assert(sizeof(LustreLayout) == 32);

constexpr const char* layout_attribute = "lustre.lov";
constexpr int64_t bytes_of_target = GiB, most_stripes = 64;

}  // namespace

void stripe_widely(const std::filesystem::path& folder, int64_t file_bytes, int64_t stripe_bytes) {
  const LustreLayout wanted{.stripe_bytes = static_cast<uint32_t>(stripe_bytes),
                            .stripes = static_cast<uint16_t>(std::min(file_bytes / bytes_of_target, most_stripes))};
  LustreLayout inherited;
  if (getxattr(folder.c_str(), layout_attribute, &inherited, sizeof inherited) < 0 && errno != ENODATA) return;
  if (wanted.stripes > std::max<int>(inherited.stripes, 1))
    setxattr(folder.c_str(), layout_attribute, &wanted, sizeof wanted, 0);
}

}  // namespace tessera
