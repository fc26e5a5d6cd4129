#include <array>
#include <cstring>

#include "token_flat.hpp"

// llm.c: 256 int32 values, of which the first are a magic number, a version and the token count; then the tokens.
namespace tessera {
namespace {

constexpr int64_t header_bytes = 1024;

struct Header {
  int32_t magic = 0, version = 0, tokens = 0;
};

struct Form {
  int32_t magic, version;
  int64_t width;
};
constexpr std::array<Form, 2> forms{{{20240520, 1, 2}, {20240801, 7, 4}}};  // GPT-2's and Llama 3's.

Header header_of(std::string_view start) {
  std::array<int32_t, 3> words{};
  std::memcpy(words.data(), start.data(), std::min(start.size(), sizeof words));
  return {words[0], words[1], words[2]};
}

const Form* form_of(const Header& header) {
  const auto* found = std::ranges::find(forms, header.magic, &Form::magic);
  return found != forms.end() ? found : nullptr;
}

}  // namespace

bool has_llmc_magic(std::string_view start) { return form_of(header_of(start)) != nullptr; }

bool has_llmc_signature(std::string_view start) {
  const Header header = header_of(start);
  return has_llmc_magic(start) && form_of(header)->version == header.version;
}

std::unique_ptr<TokenReader> open_llmc_tokens(const std::filesystem::path& file) {
  const std::string path = file.string();
  const File opened(file, File::Mode::read);
  const int64_t size = opened.size();
  std::string start(std::min<int64_t>(size, sizeof(Header)), '\0');
  opened.read(0, std::as_writable_bytes(std::span(start)));
  const Header header = header_of(start);
  const Form* form = form_of(header);
  if (form == nullptr) {
    refuse(
        "{}: is not an llm.c token file: it starts with {}, not {} or {}; without a header, set data.format to "
        "uint16 or uint32",
        path, header.magic, forms[0].magic, forms[1].magic);
  }
  if (size < header_bytes) {
    refuse("{}: is cut short: it has {} bytes, and an llm.c header alone has {}", path, size, header_bytes);
  }
  if (header.version != form->version) {
    refuse("{}: is an llm.c file of version {}; with magic number {} only version {} is known", path, header.version,
           header.magic, form->version);
  }
  if (const int64_t expected = header_bytes + header.tokens * form->width; size != expected) {
    refuse("{}: has {} bytes, but its llm.c header gives {} tokens, which take {}; it is {}", path, size, header.tokens,
           expected, size < expected ? "cut short" : "damaged");
  }
  if (header.tokens == 0) refuse("{}: is empty: its llm.c header gives 0 tokens", path);
  if (form->width == 2) return std::make_unique<FlatTokens<uint16_t>>(file, header_bytes);
  return std::make_unique<FlatTokens<uint32_t>>(file, header_bytes);
}

}  // namespace tessera
