#include "tessera/hub/data_tokenizer.hpp"

#include <xxhash.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <sstream>

#include "../model_files.hpp"
#include "generation_ids.hpp"
#include "tessera/core/json.hpp"
#include "tessera/core/progress.hpp"
#include "tokenizer_record.hpp"
#include "vocabulary.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

struct RecordedTokenizer {
  std::string name;  // For messages.
  ModelFiles files;
  Vocabulary vocabulary;

  RecordedTokenizer(const fs::path& file, const TokenizerRecord& record)
      : name(fmt::format("{} (tokenized for {})", file.string(), show(record.source))),
        files(read_recorded_tokenizer(file)),
        vocabulary(files, file.string()) {}
};

// Of a model without a tokenizer only its configuration's ids are known.
std::optional<std::string> conflict_with_model(const Vocabulary& data, const TokenReadingModel& model,
                                               const Vocabulary& own) {
  if (has_tokenizer(model.files)) return data.conflict_with(own);
  if (model.files.contains(byte_tokens_mark) && !data.is_bytes())
    return "each byte of raw text is a token to the model";
  const nlohmann::json config = peek_json(model.files, config_file);
  for (const nlohmann::json& id : json_member(config, "eos_token_id")) {
    if (id.is_number_unsigned() && id < model.vocab_size && data.is_whole() && !data.token(id.get<int64_t>())) {
      return fmt::format("id {} is unused, not the end token", show(id));
    }
  }
  return std::nullopt;
}

// Takes in the records of a run one by one, and keeps no more than two vocabularies however many there are.
class RecordSurvey {
 public:
  explicit RecordSurvey(const TokenReadingModel& model) : model_(model), own_(model.files, model.name) {}

  void take(const TokenSource& source) {
    const TokenizerRecord record = parse_tokenizer_record(tokenizer_record_text(source.path), source.path);
    const bool chat = !record.templates.empty();
    if (!formats_.contains(record.digest)) take_tokenizer(source.path, record);
    if (chat) take_chat(source, record);
    if (!source.trains) return;
    trained_ = widest_;
    for (const int64_t id : record.stop_tokens) {
      if (id < model_.vocab_size && std::ranges::count(stops_, id) == 0) stops_.push_back(id);
    }
  }

  ModelFiles files() const {
    ModelFiles files = model_.files;
    if (!trained_) return files;
    if (!own_tokenizer_serves()) {
      replace_tokenizer(files, trained_->files);
      const ChatFormat own{chat_templates(model_.files), named_tokens(model_.files)};
      if (!chat_ && !own.templates.empty()) set_chat_format(files, own);
    }
    if (chat_) set_chat_format(files, *chat_);
    add_stop_tokens(files, stops_);
    if (chat_) complete_generation_config(files);
    return files;
  }

 private:
  void take_tokenizer(const fs::path& file, const TokenizerRecord& record) {
    const auto next = std::make_shared<const RecordedTokenizer>(file, record);
    if (const auto conflict = conflict_with_model(next->vocabulary, model_, own_)) {
      refuse(
          "{} does not suit {}: {}. Make it again with scripts/prepare_text.py and the model's own tokenizer{}",
          next->name, model_.name, *conflict,
          model_.takes_tokenizer ? "; or, to teach the model the other one, name its folder in model.tokenizer" : "");
    }
    formats_[record.digest] = {chat_templates(next->files), named_tokens(next->files)};
    if (!widest_) {
      widest_ = next;
      return;
    }
    auto conflict = next->vocabulary.conflict_with(widest_->vocabulary);
    const bool wider = !widest_->vocabulary.covers(next->vocabulary);
    if (!conflict && wider && !next->vocabulary.covers(widest_->vocabulary)) conflict = "each has tokens of its own";
    if (conflict) {
      refuse("{} has another tokenizer than {}: {}. Make both with scripts/prepare_text.py from one folder", next->name,
             widest_->name, *conflict);
    }
    if (wider) widest_ = next;
  }

  void take_chat(const TokenSource& source, const TokenizerRecord& record) {
    const ChatFormat& whole = formats_.at(record.digest);
    for (const auto& [name, text] : record.templates) {
      const ChatFormat format{{{name, text}}, whole.tokens};
      const auto& [first_file, first] = first_uses_.try_emplace(name, source.path, format).first->second;
      const std::string token = differing_token(format, first);
      if (same_template(text, first.templates.at(name)) && token.empty()) continue;
      refuse(
          "{} was rendered with another {} than {}. Make both with scripts/prepare_text.py from one folder, and "
          "with the same --chat-template",
          source.path.string(), same_template(text, first.templates.at(name)) ? token : "chat template",
          first_file.string());
    }
    if (!source.trains) return;
    if (!chat_) chat_ = whole;
    // transformers prefers a template for tools where there is one, but a file without it was rendered with another.
    std::erase_if(chat_->templates, [&](const auto& entry) {
      return !whole.templates.contains(entry.first) && !first_uses_.contains(entry.first);
    });
    for (const auto& [name, text] : record.templates) chat_->templates[name] = text;
  }

  // Prefers the source's own files, since a record's were saved again by some version of transformers.
  bool own_tokenizer_serves() const {
    const Vocabulary& data = trained_->vocabulary;
    return own_.is_whole() && own_.covers(data) && (own_.frames_text_as(data) || !data.covers(own_));
  }

  const TokenReadingModel& model_;
  const Vocabulary own_;
  std::map<std::string, ChatFormat> formats_;                          // By digest.
  std::map<std::string, std::pair<fs::path, ChatFormat>> first_uses_;  // By the template's name.
  std::shared_ptr<const RecordedTokenizer> widest_, trained_;          // Of all files so far, and of those that train.
  std::optional<ChatFormat> chat_;
  std::vector<int64_t> stops_;
};

}  // namespace

std::vector<TokenSource> distinct_records(std::span<const TokenSource> sources, const Job& job) {
  std::string found;
  job.agree([&] {
    for (size_t index = job.rank(); index < sources.size(); index += job.size()) {
      if (sources[index].format != DataFormat::hdf5) continue;
      const std::string text = tokenizer_record_text(sources[index].path);
      const uint64_t hash = XXH64(text.data(), text.size(), sources[index].trains ? 1 : 0);
      if (!text.empty()) found += fmt::format("{} {} ", index, hash);
      heartbeat();
    }
  });
  std::map<size_t, uint64_t> hashes;
  for (const std::string& part : job.gather_all(found)) {
    std::istringstream stream(part);
    for (size_t index = 0; stream >> index;) stream >> hashes[index];
  }
  std::set<uint64_t> seen;
  std::vector<TokenSource> distinct;
  for (const auto& [index, hash] : hashes) {
    if (seen.insert(hash).second) distinct.push_back(sources[index]);
  }
  return distinct;
}

ModelFiles files_after_training(const TokenReadingModel& model, std::span<const TokenSource> recorded) {
  if (recorded.empty()) return model.files;
  RecordSurvey survey(model);
  for (const TokenSource& source : recorded) {
    survey.take(source);
    heartbeat();
  }
  return survey.files();
}

int64_t tokenizer_size(const ModelFiles& files, const std::string& owner) { return Vocabulary(files, owner).size(); }

}  // namespace tessera
