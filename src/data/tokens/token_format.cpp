#include <algorithm>
#include <array>
#include <cctype>
#include <optional>
#include <vector>

#include "tessera/core/ascii.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/log.hpp"
#include "tessera/data/token_file.hpp"
#include "tessera/data/token_reader.hpp"
#include "tessera/deck/keys.hpp"
#include "tessera/storage/file_patterns.hpp"
#include "tessera/storage/files.hpp"
#include "tessera/storage/hdf5.hpp"

// Which files a list names, and the format of each.
namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view numpy_signature = "\x93NUMPY";

constexpr std::array text_extensions{".txt", ".text", ".md", ".rst", ".tex", ".html", ".xml", ".csv", ".tsv", ".log",
                                     ".ini", ".c",    ".cc", ".cpp", ".cu",  ".cuh",  ".h",   ".hpp", ".py",  ".sh"};

// Records and archives, which only prepare_text.py or the user's own tools can make tokens of.
constexpr std::array record_extensions{".jsonl", ".ndjson",  ".json", ".jl",  ".jsonlines", ".parquet",
                                       ".arrow", ".feather", ".gz",   ".zst", ".zstd",      ".lz4",
                                       ".bz2",   ".xz",      ".zip",  ".tar", ".pdf",       ".docx"};

std::string signature_of(const File& file, int64_t length = 8) {
  const int64_t size = file.size();
  if (size == 0) refuse("{}: is empty", file.path().string());
  std::string bytes(std::min(size, length), '\0');
  file.read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string lower_extension(const fs::path& file) { return lower_case(file.extension().string()); }

// Also with a further ending, as in chats.jsonl.1.
bool has_record_extension(const fs::path& file) {
  return std::ranges::count(record_extensions, lower_extension(file)) > 0 ||
         (lower_extension(file) != ".bin" && std::ranges::count(record_extensions, lower_extension(file.stem())) > 0);
}

// Tokens of two or four bytes soon include a byte that text never has, though a handful may not.
bool starts_like_text(const fs::path& file) {
  const auto is_text = [](unsigned char byte) { return byte >= ' ' || std::isspace(byte) != 0; };
  const std::string start = signature_of(File(file, File::Mode::read), 4096);
  return start.size() >= 16 && std::ranges::all_of(start, is_text);
}

bool starts_like_an_archive(std::string_view signature) {
  constexpr std::array marks{
      "PAR1", "ARROW1",      "\xff\xff\xff\xff", "\x1f\x8b\x08", "\x28\xb5\x2f\xfd", "\x04\x22\x4d\x18",
      "BZh",  "\xfd\x37zXZ", "PK\x03\x04",       "%PDF"};
  return std::ranges::any_of(marks, [&](const char* mark) { return signature.starts_with(mark); });
}

[[noreturn]] void ask_for_tokens(const fs::path& file) {
  refuse(
      "{0}: is not a token file. Make one with `scripts/prepare_text.py MODEL_FOLDER tokens.h5 {0}`, and name "
      "tokens.h5 in its place",
      file.string());
}

// No data.format can read an archive, and only `text` can read plain text.
void refuse_untokenized(const fs::path& file, std::string_view signature, DataFormat format) {
  const bool records = has_record_extension(file);
  if (records && starts_like_an_archive(signature)) ask_for_tokens(file);
  if (format != DataFormat::text && (records || has_text_extension(file)) && starts_like_text(file)) {
    ask_for_tokens(file);
  }
}

[[noreturn]] void ask_for_format(const fs::path& file) {
  if (file.extension() == ".h5" || file.extension() == ".hdf5") {
    refuse("{}: is named like an HDF5 file, but its signature is damaged or missing", file.string());
  }
  if (file.extension() == ".safetensors") {
    refuse("{}: holds a model's weights, not data; model.init_from takes the folder that it is in", file.string());
  }
  if (has_record_extension(file)) ask_for_tokens(file);
  refuse(
      "{}: neither its contents nor its extension give its format. Text and records go through "
      "scripts/prepare_text.py first. For bare token ids, set data.format to uint16 or uint32; for a model whose "
      "tokens "
      "are bytes, to text",
      file.string());
}

fs::path index_of(const fs::path& file) { return fs::path(file).replace_extension(".idx"); }

bool has_index_beside_it(const fs::path& file) {
  std::error_code ignored;
  return file.extension() == ".bin" && fs::exists(index_of(file), ignored);
}

// Read as flat tokens, these headers would pass for data.
std::optional<DataFormat> format_by_signature(std::string_view signature) {
  if (signature == hdf5::signature) return DataFormat::hdf5;
  if (signature == megatron_signature) return DataFormat::megatron;
  if (has_llmc_signature(signature)) return DataFormat::llmc;
  return std::nullopt;
}

const char* kind_of_file(DataFormat format) {
  if (format == DataFormat::hdf5) return "an HDF5 file";
  return format == DataFormat::llmc ? "an llm.c token file" : "a Megatron index";
}

DataFormat guess_format(const fs::path& file, std::string_view signature) {
  if (has_text_extension(file)) return DataFormat::text;
  if (has_llmc_magic(signature)) return DataFormat::llmc;
  if (file.extension() == ".idx" || has_index_beside_it(file)) return DataFormat::megatron;
  if (!hdf5::has_signature(file)) ask_for_format(file);
  return DataFormat::hdf5;
}

// A Megatron .bin file may be read as flat tokens, but only at the token width that its index gives.
void check_width_of_index(const fs::path& file, DataFormat format) {
  if (!has_index_beside_it(file)) return;
  int64_t width = 0;
  try {
    width = megatron_token_width(index_of(file));
  } catch (const Error&) {
    return;  // Another program's index, or a damaged one, which this format does not need.
  }
  if (format == DataFormat::text) {  // Only a warning, so that such runs can still resume.
    if (width == 1) return;
    warn(
        fmt::format("{}: its Megatron index gives {} bytes a token, but data.format = text takes each byte as one; "
                    "should it be megatron or auto?",
                    file.string(), width));
    return;
  }
  if (width == (format == DataFormat::uint16 ? 2 : 4)) return;
  refuse("{}: its Megatron index gives {} bytes a token, but data.format is {}; set it to megatron or auto",
         file.string(), width, name_of(format));
}

bool may_be_megatron(DataFormat format) { return format == DataFormat::automatic || format == DataFormat::megatron; }

}  // namespace

bool has_text_extension(const fs::path& file) { return std::ranges::count(text_extensions, lower_extension(file)) > 0; }

std::string_view name_of(DataFormat format) { return find_key("data.format")->type.keyword_for(format); }

DataFormat identify_token_format(const fs::path& file, DataFormat format) {
  const std::string signature = signature_of(File(file, File::Mode::read));
  if (signature.starts_with(numpy_signature)) {
    refuse("{}: is a NumPy .npy file, whose header would pass for tokens; ndarray.tofile writes one without it",
           file.string());
  }
  const std::optional<DataFormat> signed_as = format_by_signature(signature);
  if (format == DataFormat::automatic) format = signed_as ? *signed_as : guess_format(file, signature);
  if (signed_as && format != *signed_as) {
    refuse("{}: is {}, but data.format is {}; set it to {} or auto", file.string(), kind_of_file(*signed_as),
           name_of(format), name_of(*signed_as));
  }
  if (format == DataFormat::hdf5 && !hdf5::has_signature(file)) {
    refuse("{}: is not an HDF5 file, but data.format is hdf5; set it to auto", file.string());
  }
  if (format == DataFormat::megatron && file.extension() != ".idx" && (signed_as || file.extension() != ".bin")) {
    refuse("{}: is not part of a Megatron pair, whose tokens are in NAME.bin and whose index is NAME.idx",
           file.string());
  }
  if (format == DataFormat::text || format == DataFormat::uint16 || format == DataFormat::uint32) {
    refuse_untokenized(file, signature, format);
    check_width_of_index(file, format);
  }
  return format;
}

fs::path with_megatron_extension(const fs::path& name, DataFormat format) {
  std::error_code ignored;
  if (!may_be_megatron(format) || fs::is_regular_file(name, ignored)) return name;
  const fs::path tokens = name.string() + ".bin";
  return fs::exists(tokens, ignored) || has_index_beside_it(tokens) ? tokens : name;
}

std::vector<fs::path> expand_token_patterns(std::span<const std::string> patterns, DataFormat format) {
  if (!may_be_megatron(format)) return expand_patterns(patterns);
  std::vector<fs::path> files;
  for (const std::string& pattern : patterns) {
    std::vector<std::string> names = matches_of(with_megatron_extension(pattern, format));
    if (names.empty()) names = matches_of(pattern + ".idx");
    if (names.empty()) refuse_unmatched(pattern);
    for (const std::string& name : names) {
      const std::string tokens = fs::path(name).replace_extension(".bin");
      if (!name.ends_with(".idx") || !std::ranges::binary_search(names, tokens)) files.emplace_back(name);
    }
  }
  return files;
}

}  // namespace tessera
