#pragma once

#include <map>
#include <optional>
#include <string>

#include "tessera/checkpoint/checkpoint.hpp"

namespace tessera {

// What the ids of a tokenizer stand for, and how it cuts text into them, as transformers would load its files.
class Vocabulary {
 public:
  // Refuses a damaged file; `owner` starts the message.
  Vocabulary(const ModelFiles& files, const std::string& owner);

  // False if the files give no more than added tokens, in a form that is read here.
  bool is_whole() const { return whole_; }
  // Each byte is the token of its own number, and there is no other but added ones.
  bool is_bytes() const;
  // One more than the largest id.
  int64_t size() const { return tokens_.empty() ? 0 : tokens_.rbegin()->first + 1; }
  std::optional<std::string> token(int64_t id) const;
  std::optional<int64_t> id_of(const std::string& token) const;

  // Why ids of this one would mislead a model of the `other`, such as `id 7 is "a", not "b"`. Either may add tokens
  // of its own, or give a name to one that the other has in reserve.
  std::optional<std::string> conflict_with(const Vocabulary& other) const;
  // It has all of the other's tokens but those in reserve.
  bool covers(const Vocabulary& other) const;
  // For two that do not conflict: whether both put the same spaces and tokens around a text.
  bool frames_text_as(const Vocabulary& other) const;

 private:
  struct Token {
    std::string text;
    bool added = false;
  };

  void read_tokenizer_json(const std::string& text, const std::string& where, std::map<int64_t, std::string>& added);
  void add_tokens(const std::map<int64_t, std::string>& added, bool at_their_ids);
  bool cuts_text_as(const Vocabulary& other) const;

  std::map<int64_t, Token> tokens_;
  bool whole_ = false;
  std::string class_;
  std::optional<uint64_t> merges_, sentencepiece_;  // Hashes.
  std::string stages_;  // JSON: the normalizer and pre-tokenizer, where they are taken from tokenizer.json as they are.
  std::string options_;  // JSON: what tokenizer_config.json says of spaces.
  std::string frame_;    // The tokens before and after a text.
};

}  // namespace tessera
