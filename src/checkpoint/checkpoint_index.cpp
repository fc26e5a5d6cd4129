#include "tessera/checkpoint/checkpoint_index.hpp"

#include <hdf5.h>
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <iomanip>
#include <numeric>
#include <sstream>

#include "tessera/core/error.hpp"
#include "tessera/core/version.hpp"
#include "tessera/storage/files.hpp"
#include "tessera/storage/hdf5.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using hdf5::check;
using hdf5::Handle;

static_assert(std::endian::native == std::endian::little, "files are read and written without swapping bytes");

constexpr const char* checksum_group = "/checksums";
constexpr int64_t largest_block = 64 * MiB;

bool is_tensor(const std::string& path) { return path.starts_with("/parameters/") || path.starts_with("/optimizer/"); }
hid_t type_of(const std::string& path) { return is_tensor(path) ? H5T_IEEE_F32LE : H5T_STD_U8LE; }

// Without timestamps, equal contents give equal files.
Handle creation_properties(hid_t kind, const std::string& what) {
  Handle properties(H5Pcreate(kind), what);
  check(H5Pset_obj_track_times(properties.id(), false), what);
  return properties;
}

// File access properties under which every allocation starts at a multiple of `alignment`.
Handle writing_access(int64_t alignment, const std::string& what) {
  Handle access = hdf5::access_without_locks(what);
  // The oldest format in which all metadata has checksums.
  check(H5Pset_libver_bounds(access.id(), H5F_LIBVER_V18, H5F_LIBVER_V18), what);
  check(H5Pset_alignment(access.id(), 1, alignment), what);
  check(H5Pset_sieve_buf_size(access.id(), 0), what);
  return access;
}

void write_attribute(const Handle& file, const char* name, int64_t value, const std::string& what) {
  const Handle space(H5Screate(H5S_SCALAR), what);
  const Handle attribute(H5Acreate2(file.id(), name, H5T_STD_I64LE, space.id(), H5P_DEFAULT, H5P_DEFAULT), what);
  check(H5Awrite(attribute.id(), H5T_NATIVE_INT64, &value), what);
}

// HDF5 can do this itself, but only with timestamps.
void create_parents(const Handle& file, const std::string& path, const std::string& what) {
  for (size_t end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1)) {
    const std::string parent = path.substr(0, end);
    if (hdf5::exists(file, parent, what)) continue;
    const Handle properties = creation_properties(H5P_GROUP_CREATE, what);
    const Handle group(H5Gcreate2(file.id(), parent.c_str(), H5P_DEFAULT, properties.id(), H5P_DEFAULT), what);
  }
}

// Returns the offset of the dataset's storage. An empty dataset has none, and a tensor's is allocated later.
int64_t reserve(const Handle& file, const std::string& path, hid_t type, const Shape& shape, const std::string& what) {
  create_parents(file, path, what);
  const Handle properties = creation_properties(H5P_DATASET_CREATE, what);
  check(H5Pset_alloc_time(properties.id(), is_tensor(path) ? H5D_ALLOC_TIME_LATE : H5D_ALLOC_TIME_EARLY), what);
  check(H5Pset_fill_time(properties.id(), H5D_FILL_TIME_NEVER), what);
  const Handle space = hdf5::space_of(shape, what);
  const Handle dataset(H5Dcreate2(file.id(), path.c_str(), type, space.id(), H5P_DEFAULT, properties.id(), H5P_DEFAULT),
                       what);
  if (element_count(shape) == 0 || is_tensor(path)) return 0;
  return check(static_cast<int64_t>(H5Dget_offset(dataset.id())), what);
}

void create_structure(const fs::path& file, CheckpointIndex& index, const std::string& what) {
  const Handle root(H5Fcreate(file.c_str(), H5F_ACC_TRUNC, creation_properties(H5P_FILE_CREATE, what).id(),
                              writing_access(1, what).id()),
                    what);
  write_attribute(root, "format_version", index.format_version, what);
  write_attribute(root, "step", index.step, what);
  write_attribute(root, "decay_end", index.decay_end, what);
  if (index.moments_start > 0) write_attribute(root, "moments_start", index.moments_start, what);
  write_attribute(root, "block_bytes", index.block_bytes, what);
  for (StoredArray& array : index.arrays) {
    const int64_t blocks = ceil_divide(array.bytes(), index.block_bytes);
    array.offset = reserve(root, array.path, type_of(array.path), array.shape, what);
    array.checksums_offset = reserve(root, checksum_group + array.path, H5T_STD_U64LE, {blocks}, what);
    array.checksums.assign(blocks, 0);
  }
  check(H5Fflush(root.id(), H5F_SCOPE_LOCAL), what);
}

// HDF5 takes an alignment only for all that it allocates while a file is open, so each has a pass of its own.
void place_tensors(const fs::path& file, const std::vector<StoredArray*>& tensors, int64_t alignment,
                   const std::string& what) {
  if (tensors.empty()) return;
  const Handle root(H5Fopen(file.c_str(), H5F_ACC_RDWR, writing_access(alignment, what).id()), what);
  for (StoredArray* tensor : tensors) {
    const Handle dataset = hdf5::open_dataset(root, tensor->path, what);
    // HDF5 allocates its storage at the first write.
    const Shape origin(tensor->shape.size(), 0), one(tensor->shape.size(), 1);
    const auto [memory, stored] = hdf5::select_box(dataset, origin, one, what);
    const float zero = 0;
    check(H5Dwrite(dataset.id(), H5T_NATIVE_FLOAT, memory.id(), stored.id(), H5P_DEFAULT, &zero), what);
    tensor->offset = check(static_cast<int64_t>(H5Dget_offset(dataset.id())), what);
  }
  check(H5Fflush(root.id(), H5F_SCOPE_LOCAL), what);
}

std::string damaged(const fs::path& file, const std::string& part) {
  return fmt::format("{}: {} is damaged", file.string(), part);
}

bool has_attribute(const Handle& root, const fs::path& file, const char* name) {
  return check(H5Aexists(root.id(), name), damaged(file, "the root group")) > 0;
}

int64_t read_attribute(const Handle& root, const fs::path& file, const char* name) {
  if (!has_attribute(root, file, name)) {
    refuse("{}: is not a Tessera checkpoint: it has no root attribute '{}'", file.string(), name);
  }
  const std::string what = damaged(file, fmt::format("attribute '{}'", name));
  const Handle attribute(H5Aopen(root.id(), name, H5P_DEFAULT), what);
  const Handle space(H5Aget_space(attribute.id()), what);
  int64_t value = -1;
  if (H5Sget_simple_extent_npoints(space.id()) == 1) check(H5Aread(attribute.id(), H5T_NATIVE_INT64, &value), what);
  if (value < 0) refuse("{}: it is not one integer of 0 or more", what);
  return value;
}

void require_known_format(const fs::path& file, int64_t format_version) {
  if (format_version <= checkpoint_format_version) return;
  refuse("{}: has format_version {}, and Tessera {} reads up to {}; use the newer Tessera that wrote it", file.string(),
         format_version, version, checkpoint_format_version);
}

// An array belongs to the checkpoint if it has checksums, so a lost one is noticed and one a user added is ignored.
std::vector<std::string> checksummed_paths(const Handle& root, const fs::path& file) {
  const std::string what = damaged(file, checksum_group);
  const Handle group(H5Gopen2(root.id(), checksum_group, H5P_DEFAULT), what);
  std::vector<std::string> paths;
  const auto collect = [](hid_t, const char* name, const H5L_info_t*, void* list) -> herr_t {
    static_cast<std::vector<std::string>*>(list)->push_back(std::string("/") + name);
    return 0;
  };
  check(H5Lvisit(group.id(), H5_INDEX_NAME, H5_ITER_NATIVE, collect, &paths), what);
  std::erase_if(paths, [&](const std::string& path) {
    const Handle object(H5Oopen(root.id(), (checksum_group + path).c_str(), H5P_DEFAULT), what);
    return H5Iget_type(object.id()) != H5I_DATASET;
  });
  std::sort(paths.begin(), paths.end());
  return paths;
}

StoredArray read_array(const Handle& root, const File& file, const std::string& path, int64_t block_bytes) {
  const std::string what = damaged(file.path(), path);
  const Handle dataset = hdf5::open_dataset(root, path, what);
  const Handle type(H5Dget_type(dataset.id()), what);
  if (H5Tequal(type.id(), type_of(path)) <= 0)
    refuse("{}: its type is not {}", what, is_tensor(path) ? "fp32" : "uint8");
  StoredArray array{path, hdf5::shape_of(dataset, what)};
  if (array.bytes() == 0) return array;
  array.offset = static_cast<int64_t>(H5Dget_offset(dataset.id()));
  if (array.offset < 0 || array.bytes() < 0 || array.bytes() > file.size() - array.offset) {
    refuse("{}: it does not lie in the file as one uncompressed piece", what);
  }
  const Handle checksums = hdf5::open_dataset(root, checksum_group + path, what);
  const int64_t blocks = ceil_divide(array.bytes(), block_bytes);
  if (hdf5::shape_of(checksums, what) != Shape{blocks}) refuse("{}: it lacks one checksum for each block", what);
  array.checksums.resize(blocks);
  check(H5Dread(checksums.id(), H5T_NATIVE_UINT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, array.checksums.data()), what);
  return array;
}

template <class Number>
void put_list(std::ostream& stream, const std::vector<Number>& list) {
  stream << ' ' << list.size();
  for (const Number number : list) stream << ' ' << number;
}

template <class Number>
void get_list(std::istream& stream, std::vector<Number>& list) {
  size_t size = 0;
  stream >> size;
  list.resize(size);
  for (Number& number : list) stream >> number;
}

}  // namespace

int64_t StoredArray::bytes() const { return checked_multiply(element_count(shape), is_tensor(path) ? 4 : 1); }

Range CheckpointIndex::block(const StoredArray& array, size_t number) const {
  const int64_t begin = static_cast<int64_t>(number) * block_bytes;
  return {begin, std::min(begin + block_bytes, array.bytes())};
}

std::vector<StoredTensor> CheckpointIndex::members(const std::string& group) const {
  std::vector<StoredTensor> found;
  for (const StoredArray& array : arrays) {
    if (array.path.starts_with(group)) found.push_back({array.path.substr(group.size()), array.shape});
  }
  return found;
}

std::vector<std::string> CheckpointIndex::slots() const {
  std::vector<std::string> found;
  if (!members(group_of(weights_slot)).empty()) found.push_back(weights_slot);
  for (const StoredTensor& tensor : members("/optimizer/")) {
    const std::string slot = tensor.name.substr(0, tensor.name.find('/'));
    if (std::ranges::count(found, slot) == 0) found.push_back(slot);
  }
  return found;
}

std::string group_of(const std::string& slot) {
  return slot == weights_slot ? "/parameters/" : "/optimizer/" + slot + "/";
}

uint64_t checksum(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

uint64_t hash_of_weights(const CheckpointIndex& index) {
  uint64_t hash = 0;
  for (const StoredArray& array : index.arrays) {
    if (array.path.starts_with(group_of(weights_slot)))
      hash = XXH64(array.checksums.data(), array.checksums.size() * sizeof(uint64_t), hash);
  }
  return hash;
}

void lay_out_checkpoint(const fs::path& file, CheckpointIndex& index, int64_t page_bytes) {
  const auto held = hdf5::lock();
  const std::string what = fmt::format("{}: cannot be written", file.string());
  create_structure(file, index, what);
  std::vector<StoredArray*> small, large;
  for (StoredArray& array : index.arrays) {
    if (is_tensor(array.path) && array.bytes() > 0) (array.bytes() < 16 * MiB ? small : large).push_back(&array);
  }
  // An NFS client writes whole pages back, so two nodes that write within one page undo each other's bytes.
  place_tensors(file, small, std::gcd(page_bytes, index.block_bytes), what);
  // Blocks of large tensors also start where a parallel file system's stripes do.
  place_tensors(file, large, std::max({page_bytes, MiB, index.block_bytes}), what);
}

CheckpointIndex read_checkpoint_index(const fs::path& file) {
  const File plain(file, File::Mode::read);
  const auto held = hdf5::lock();
  const Handle root = hdf5::open_read_only(file);
  CheckpointIndex index;
  index.format_version = read_attribute(root, file, "format_version");
  require_known_format(file, index.format_version);
  index.step = read_attribute(root, file, "step");
  index.decay_end = read_attribute(root, file, "decay_end");
  if (has_attribute(root, file, "moments_start")) index.moments_start = read_attribute(root, file, "moments_start");
  index.block_bytes = read_attribute(root, file, "block_bytes");
  if (index.block_bytes == 0 || index.block_bytes % 4 != 0 || index.block_bytes > largest_block) {
    refuse("{}: it is {}", damaged(file, "attribute 'block_bytes'"), index.block_bytes);
  }
  for (const std::string& path : checksummed_paths(root, file)) {
    index.arrays.push_back(read_array(root, plain, path, index.block_bytes));
  }
  return index;
}

bool is_checkpoint(const fs::path& file) {
  const auto held = hdf5::lock();
  const Handle root = hdf5::open_read_only(file);
  return has_attribute(root, file, "format_version") && has_attribute(root, file, "step");
}

void refuse_newer_checkpoint(const fs::path& file) {
  int64_t format_version = 0;
  try {
    const File regular(file, File::Mode::read);
    const auto held = hdf5::lock();
    format_version = read_attribute(hdf5::open_read_only(file), file, "format_version");
  } catch (const Error&) {
    return;
  }
  require_known_format(file, format_version);
}

std::string pack(const CheckpointIndex& index) {
  std::ostringstream stream;
  stream << index.format_version << ' ' << index.step << ' ' << index.decay_end << ' ' << index.moments_start << ' '
         << index.block_bytes;
  for (const StoredArray& array : index.arrays) {
    stream << ' ' << std::quoted(array.path) << ' ' << array.offset << ' ' << array.checksums_offset;
    put_list(stream, array.shape);
    put_list(stream, array.checksums);
  }
  return stream.str();
}

CheckpointIndex unpack_checkpoint_index(const std::string& text) {
  std::istringstream stream(text);
  CheckpointIndex index;
  stream >> index.format_version >> index.step >> index.decay_end >> index.moments_start >> index.block_bytes;
  for (StoredArray array; stream >> std::quoted(array.path) >> array.offset >> array.checksums_offset;) {
    get_list(stream, array.shape);
    get_list(stream, array.checksums);
    index.arrays.push_back(array);
  }
  return index;
}

}  // namespace tessera
