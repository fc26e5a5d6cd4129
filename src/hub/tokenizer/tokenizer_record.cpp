#include "tokenizer_record.hpp"

#include <hdf5.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "../model_files.hpp"
#include "tessera/core/json.hpp"
#include "tessera/storage/hdf5.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* record_dataset = "/tokenizer/record";
constexpr const char* recorded_files_group = "/tokenizer/files";

[[noreturn]] void refuse_record(const fs::path& file, const std::string& part, const char* fault) {
  refuse("{}: {} {}; make the file again with scripts/prepare_text.py", file.string(), part, fault);
}

std::string read_recorded_bytes(const hdf5::Handle& opened, const fs::path& file, const std::string& name) {
  const std::string what = fmt::format("{}: {}", file.string(), name);
  const hdf5::Handle dataset = hdf5::open_dataset(opened, name, what);
  const hdf5::Handle type(H5Dget_type(dataset.id()), what);
  const Shape shape = hdf5::shape_of(dataset, what);
  if (shape.size() != 1 || H5Tget_class(type.id()) != H5T_INTEGER || H5Tget_size(type.id()) != 1) {
    refuse_record(file, name, "is not a list of bytes");
  }
  if (shape[0] < 0 || shape[0] > largest_model_file) {
    refuse("{} has {} bytes, past the limit of {}", what, shape[0], format_bytes(largest_model_file));
  }
  std::string bytes(shape[0], '\0');
  hdf5::check(H5Dread(dataset.id(), type.id(), H5S_ALL, H5S_ALL, H5P_DEFAULT, bytes.data()), what);
  return bytes;
}

}  // namespace

std::string tokenizer_record_text(const fs::path& file) {
  const auto held = hdf5::lock();
  const hdf5::Handle opened = hdf5::open_read_only(file);
  const std::string what = file.string() + ": /tokenizer";
  if (!hdf5::exists(opened, "/tokenizer", what)) return "";
  // Another program may have a dataset of this name.
  if (H5Iget_type(hdf5::Handle(H5Oopen(opened.id(), "/tokenizer", H5P_DEFAULT), what).id()) != H5I_GROUP) return "";
  return hdf5::exists(opened, record_dataset, what) ? read_recorded_bytes(opened, file, record_dataset) : "";
}

TokenizerRecord parse_tokenizer_record(const std::string& text, const fs::path& file) {
  const json record = parse_json_object(text, fmt::format("{}: {}", file.string(), record_dataset));
  const json &source = json_member(record, "source"), &digest = json_member(record, "digest");
  const json &templates = json_member(record, "chat_templates"), &stops = json_member(record, "stop_tokens");
  const auto is_text = [](const json& value) { return value.is_string(); };
  if (!source.is_string() || !digest.is_string() || !templates.is_object() || !stops.is_array() ||
      !std::all_of(templates.begin(), templates.end(), is_text) ||
      !std::all_of(stops.begin(), stops.end(), is_token_id)) {
    refuse_record(file, record_dataset, "lacks a sound source, digest, chat_templates or stop_tokens");
  }
  return {source, digest, templates.get<ChatTemplates>(), stops.get<std::vector<int64_t>>()};
}

ModelFiles read_recorded_tokenizer(const fs::path& file) {
  const auto held = hdf5::lock();
  const hdf5::Handle opened = hdf5::open_read_only(file);
  const std::string what = fmt::format("{}: {}", file.string(), recorded_files_group);
  std::vector<std::string> names;
  if (hdf5::exists(opened, recorded_files_group, what)) {
    const hdf5::Handle group(H5Gopen2(opened.id(), recorded_files_group, H5P_DEFAULT), what);
    const auto collect = [](hid_t, const char* name, const H5L_info_t*, void* list) -> herr_t {
      static_cast<std::vector<std::string>*>(list)->emplace_back(name);
      return 0;
    };
    hdf5::check(H5Lvisit(group.id(), H5_INDEX_NAME, H5_ITER_NATIVE, collect, &names), what);
  }
  ModelFiles files;
  for (const std::string& name : names) {
    if (is_tokenizer_file(name)) files[name] = read_recorded_bytes(opened, file, recorded_files_group + ("/" + name));
  }
  if (!has_tokenizer(files)) refuse_record(file, recorded_files_group, "holds no tokenizer");
  return files;
}

}  // namespace tessera
