#include <random>

#include "catch.hpp"
#include "decks.hpp"
#include "temporary_folder.hpp"
#include "tessera/core/dtype.hpp"

namespace tessera::test {
namespace {

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

Settings settings_of_line(const std::string& section, const std::string& line) {
  return deck_of("[data]\nsequence_length = 1\n[" + section + "]\n" + line).settings(false);
}

}  // namespace

TEST_CASE("a deck means the same however it was saved", "[deck]") {
  const std::string plain = small_deck;
  for (const std::string& text :
       {"\xEF\xBB\xBF" + plain, replaced(plain, "\n", "\r\n"), replaced(plain, "\n", "\r"), replaced(plain, " ", "\t"),
        replaced(plain, " ", ""), replaced(plain, " ", "\u00A0"), plain.substr(0, plain.size() - 1),
        replaced(plain, "\n", "  # it's a = \"note\n\n; more\n\t"), replaced(plain, "\n", "\u00A0;[x]\n"),
        replaced(replaced(plain, "[model]", "[ MODEL ]"), "family = llama", "Family = 'LLaMA' # quoted"),
        replaced(plain, "steps = 10", "steps = \"1e1\""), plain + "[model]\n[run]\nseed = +1.0\n"}) {
    CAPTURE(text);
    CHECK(resolve(deck_of(text)) == resolve(deck_of(plain)));
  }
}

TEST_CASE("paths keep their case, spaces, accents and comment marks", "[deck]") {
  for (const auto& [written, meant] :
       std::vector<std::pair<std::string, std::string>>{{"My Runs/été # note", "My Runs/été"},
                                                        {"run#3;a", "run#3;a"},
                                                        {"\"run #3\" ; note", "run #3"},
                                                        {"o'brien/a=b, c # it's", "o'brien/a=b, c"},
                                                        {"' a\"b '", " a\"b "},
                                                        {"'\u201Ca\u201D'", "\u201Ca\u201D"},
                                                        {"a # caf\xE9 in Latin-1", "a"},
                                                        {"./none", "./none"}}) {
    CHECK(settings_of_line("run", "directory = " + written).run.directory == meant);
  }
  CHECK(settings_of_line("data", "train = b c.txt,\"x, #y\" , *.md # z, w").data.train ==
        Words{"b c.txt", "x, #y", "*.md"});
  CHECK(settings_with({"run.directory=a #b"}).run.directory == "a #b");
}

TEST_CASE("quantities are read with their units", "[deck]") {
  for (const auto& [text, bytes] : std::vector<std::pair<std::string, int64_t>>{{"4096", 4096},
                                                                                {"1e6", 1000000},
                                                                                {"512MiB", 536870912},
                                                                                {"70GB", 70000000000},
                                                                                {"1.5 gib", 1610612736},
                                                                                {"2kB", 2000},
                                                                                {"8B", 8}}) {
    CHECK(settings_with({"memory.chunk_size=" + text}).memory.chunk_size == bytes);
  }
  for (const auto& [text, seconds] : std::vector<std::pair<std::string, double>>{{"90s", 90},
                                                                                 {"30m", 1800},
                                                                                 {"3H", 10800},
                                                                                 {"1h 30m", 5400},
                                                                                 {"0.5s", 0.5},
                                                                                 {"2d", 172800},
                                                                                 {"3:50:00", 13800},
                                                                                 {"1-12:00:09", 129609},
                                                                                 {"None", 0},
                                                                                 {"0", 0}}) {
    CHECK(settings_with({"checkpoint.every_time=" + text}).checkpoint.every_seconds == seconds);
  }
  CHECK(settings_with({"train.steps=1.5E3"}).train.steps == 1500);
  CHECK(settings_with({"run.seed=18446744073709551615"}).run.seed == UINT64_MAX);
  for (const std::string word : {"true", "Yes", "ON"}) CHECK(settings_with({"data.shuffle=" + word}).data.shuffle);
  for (const std::string word : {"False", "no", "off"}) CHECK(!settings_with({"data.shuffle=" + word}).data.shuffle);
}

TEST_CASE("a bad value is refused with its key and the cause", "[deck]") {
  struct Case {
    std::string key;
    Words values;
    std::string cause;
  };
  const std::vector<Case> cases{
      {"optimizer.learning_rate", {"0,001"}, "decimal point"},
      {"optimizer.learning_rate",
       {"1e-3x", "nan", "inf", "1e999", "1e39", "-1", "+-1", "0x10", "1 2", "auto"},
       "a number from 0"},
      {"optimizer.beta2", {"1"}, "to below 1"},
      {"model.dropout", {"1", "10%"}, "to below 1"},
      {"optimizer.epsilon", {"0", "1e-60"}, "from 1e-37"},
      {"train.epochs", {"0"}, "above 0"},
      {"train.steps", {"-1", "1.5", "1e10", "10k", "1_000"}, "whole number from 0 to 1000000000"},
      {"train.steps", {"10.000", "10,000", "10 000", "1.000.000"}, "do not group digits"},
      {"optimizer.learning_rate", {"1e\u22123"}, "U+2212, which is not ASCII"},
      {"train.batch_size", {"0"}, "whole number from 1 to"},
      {"train.steps", {"10#note"}, "white space before"},
      {"train.steps", {"", "\"\""}, "empty"},
      {"run.seed", {"18446744073709551616", "1e19", "-1"}, "2^64-1"},
      {"model.vocab_size", {"2147483648"}, "to 1073741824"},
      {"data.shuffle", {"ture"}, "Did you mean true?"},
      {"data.shuffle", {"1"}, "true or false"},
      {"optimizer.type", {"adam"}, "Did you mean adamw?"},
      {"model.family", {"bert", "none"}, "gpt2, llama, mistral"},
      {"parallel.stage_layers", {"2,x", "2,-1", "2.5"}, "a list of whole numbers"},
      {"memory.placement", {"gemini"}, "auto or static"},
      {"memory.chunk_size", {"512M", "4.5", "-1GB", "GB", "1e300GB"}, "512MiB"},
      {"checkpoint.every_time",
       {"240", "4:00", "1:60:00", "1-12", "30m1h", "-5s", "5ms", "1:2:3:4", "1h30"},
       "ambiguous"},
      {"data.train", {"a,,b", "a,"}, "item of the list is empty"},
      {"data.train", {"\"a"}, "not closed"},
      {"data.train", {"\"a\" \"b\""}, "follows the closing quote"},
      {"run.directory", {"\u201Ca\u201D"}, "typographic"},
      {"run.directory", {"~/run", "$SCRATCH/run"}, "not expanded"},
      {"run.allow_change", {"run.seed,optimizer.lr"}, "did you mean optimizer.learning_rate?"}};
  for (const Case& bad : cases) {
    for (const std::string& value : bad.values) {
      const std::string word = fmt::format("{}={}", bad.key, value);
      CAPTURE(word);
      CHECK_ERROR(bad_input, deck_with({word}), "command line: " + bad.key, bad.cause);
    }
  }
}

TEST_CASE("a bad line is refused with its number and the nearest valid name", "[deck]") {
  for (const auto& example : std::vector<std::pair<std::string, std::string>>{
           {"[model]\r\n\r\nwidht = 8", ":3: unknown key 'model.widht'; did you mean model.width?"},
           {"[model]\r\rn_layer = 8", ":3: unknown key 'model.n_layer'; did you mean model.layers?"},
           {"[optimizer]\nwarmup = 8", "did you mean optimizer.warmup_steps?"},
           {"[train]\nlearning_rate = 1", "'learning_rate' under [optimizer]"},
           {"[train]\ntrain.steps = 1", "'steps' under [train]"},
           {"[model]\nsequence_lenght = 1", "did you mean data.sequence_length?"},
           {"[memory]\nzzz = 1", "[memory] has device_budget, host_budget"},
           {"# note\nsteps = 1", ":2: 'steps' comes before any [section]; the key is train.steps"},
           {"[optimiser]", ":1: unknown section '[optimiser]'; did you mean [optimizer]?"},
           {"[]", "the sections are run, model"},
           {"[model", ":1: found '[model'"},
           {"[model] width = 8", "only its name"},
           {"[model]\nwidth: 8", ":2: found 'width: 8'; a line is 'key = value'"},
           {"[model]\n= 8", ":2: found '= 8'"},
           {"[model]\nwidth = # 8", "The value is empty"},
           {"[model]\nwidth = 8\n[run]\n[model]\nWIDTH = 8",
            ":5: model.width is repeated; it is first set at decks/my.ini:2"},
           {"[model]\nwidth\u200B = 8", "U+200B, which is not ASCII"},
           {"[model]\n\uFEFF[run]", "U+FEFF, which is not ASCII"},
           {"[run]\ndirectory = caf\xE9", ":2: this line is not UTF-8"},
           {std::string("\xFF\xFE[\0", 4), "UTF-16"},
           {std::string("[\0m\0", 4), "zero bytes"},
           {std::string(2000000, '#'), "1.00 MiB at most"}}) {
    CHECK_ERROR(bad_input, deck_of(example.first), "decks/my.ini", example.second);
  }
  CHECK_ERROR(bad_input, deck_with({"train.steps"}), "command line", "KEY=VALUE");
  CHECK_ERROR(bad_input, deck_with({"steps=3"}), "command line", "train.steps");
}

TEST_CASE("a deck is read from a file, or refused with the reason", "[deck]") {
  const TemporaryFolder folder;
  CHECK(Deck::read(folder.write("my run.v2.ini", small_deck), {}, layer_kinds()).settings(true).run.directory ==
        "runs/my run.v2");
  CHECK_ERROR(bad_input, Deck::read(folder.path("absent.ini"), {}, layer_kinds()), "absent.ini", "No such file");
  CHECK_ERROR(bad_input, Deck::read(folder.path(""), {}, layer_kinds()), "Is a directory");
}

TEST_CASE("numbers survive the resolved deck to the last bit", "[deck]") {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const auto rate = same_bits<double>(random() % same_bits<uint64_t>(1e38));
    const DeckValues stored = resolve(deck_with({fmt::format("optimizer.learning_rate={:.17e}", rate)}));
    CHECK(settings_with({"optimizer.learning_rate=" + stored.at("optimizer.learning_rate")}).optimizer.learning_rate ==
          rate);
  }
}

TEST_CASE("a damaged deck is refused, or resolves to values that read back as themselves", "[deck]") {
  const std::string letters = "[]=#;,\"' \t\r\n.-+e09a~";
  const std::string whole = std::string(small_deck) + "[run]\ndirectory = 'a b' # c\n[data]\nvalidation = x, \"y,z\"\n";
  std::mt19937 random(2);
  int accepted = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string text = whole;
    const size_t at = text.size() - 1 - random() % (trial % 2 == 0 ? 50 : text.size());
    const size_t removed = random() % 3;
    text.replace(at, removed, 1, letters[random() % letters.size()]);
    CAPTURE(text);
    DeckValues stored;
    try {
      deck_of(text).settings(true);
      stored = resolve(deck_of(text));
    } catch (const Error& error) {
      REQUIRE(error.status() == ExitStatus::bad_input);
      REQUIRE(std::string(error.what()).starts_with("decks/my.ini"));
      continue;
    }
    Words again;
    for (const auto& [key, value] : stored) again.push_back(fmt::format("{}={}", key, value));
    REQUIRE(resolve(deck_of("", again)) == stored);
    ++accepted;
  }
  CHECK(accepted > 100);
}

}  // namespace tessera::test
