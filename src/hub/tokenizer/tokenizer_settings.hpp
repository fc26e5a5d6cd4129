#pragma once

#include <map>
#include <string>

#include "tessera/checkpoint/checkpoint.hpp"

// What transformers makes of a folder's tokenizer beside its vocabulary: class, named tokens and chat templates.
namespace tessera {

// The class that takes tokenizer.json as it is. The others rebuild all but its vocabulary.
inline constexpr const char* plain_tokenizer_class = "PreTrainedTokenizer";

// As AutoTokenizer chooses it, which config.json has a say in. Without the ending Fast.
std::string tokenizer_class(const ModelFiles& files);
// Replaces config.json, in such a way that the tokenizer keeps its class.
void replace_config(ModelFiles& files, const std::string& config);
// Removes the whole tokenizer of `files`, and puts that of `source` in its place.
void replace_tokenizer(ModelFiles& files, ModelFiles source);

// Such as eos_token, to the token's text.
std::map<std::string, std::string> named_tokens(const ModelFiles& files);

// By name; a sole one is "default".
using ChatTemplates = std::map<std::string, std::string>;
ChatTemplates chat_templates(const ModelFiles& files);
// Whether Jinja reads the two alike.
bool same_template(const std::string& one, const std::string& other);

// All that decides how a conversation is rendered.
struct ChatFormat {
  ChatTemplates templates;
  std::map<std::string, std::string> tokens;
};
// The first named token that a template of `one` uses and that `other` spells otherwise, or else nothing.
std::string differing_token(const ChatFormat& one, const ChatFormat& other);
// Leaves no other template, and changes no file that is right as it is.
void set_chat_format(ModelFiles& files, const ChatFormat& format);

}  // namespace tessera
