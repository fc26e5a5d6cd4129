#include "catch.hpp"
#include "decks.hpp"

namespace tessera::test {
namespace {

Architecture architecture_with(const Words& overrides) { return own_architecture(deck_with(overrides)); }

Words restart_with(const Words& overrides, const DeckValues& stored = resolve(deck_with({}))) {
  return check_restart(stored, resolve(deck_with(overrides)), settings_with(overrides).run.allow_change, layer_kinds());
}

}  // namespace

TEST_CASE("keys that are left out have their documented defaults", "[deck]") {
  const auto [run, model, data, train, optimizer, parallel, memory, checkpoint, lora] = settings_with({});
  CHECK(run.directory == "runs/my");
  CHECK((run.seed == 1 && run.allow_change.empty() && run.deterministic && !run.share_gpu));
  CHECK((run.device == DeviceChoice::automatic && run.precision == Precision::automatic && !run.threads &&
         !run.scramble));
  CHECK((!model.init_from && !model.tokenizer && model.init_std == 0.02 && model.dropout == 0));
  CHECK((data.validation.empty() && data.format == DataFormat::automatic && data.shuffle));
  CHECK((!train.epochs && train.evaluate_every == 0));
  CHECK((optimizer.kind == OptimizerKind::adamw && optimizer.schedule == RateSchedule::cosine));
  CHECK((optimizer.learning_rate == 3e-4 && optimizer.min_learning_rate == 0 && optimizer.warmup_steps == 0));
  CHECK((!optimizer.decay_start && !optimizer.decay_end && optimizer.weight_decay == 0 && optimizer.clip_norm == 1));
  CHECK((optimizer.beta1 == 0.9 && optimizer.beta2 == 0.95 && optimizer.epsilon == 1e-8 && optimizer.momentum == 0));
  CHECK((!parallel.pipeline && !parallel.data && !parallel.tensor && !parallel.microbatch_size));
  CHECK((!memory.device_budget && !memory.chunk_size));
  CHECK((checkpoint.every_steps == 0 && checkpoint.every_seconds == 1800 && checkpoint.keep == 2));
}

TEST_CASE("every key reaches its own field", "[deck]") {
  const auto [run, model, data, train, optimizer, parallel, memory, checkpoint, lora] =
      settings_with({"run.directory=d",
                     "run.seed=2",
                     "run.allow_change=\"Run.Seed, data.shuffle\"",
                     "run.deterministic=no",
                     "run.share_gpu=yes",
                     "run.threads=3",
                     "run.scramble=0",
                     "model.init_from=i",
                     "model.tokenizer=t",
                     "model.init_std=4",
                     "model.dropout=0.1",
                     "data.validation=v,w",
                     "train.evaluate_every=5",
                     "optimizer.learning_rate=7",
                     "optimizer.min_learning_rate=6",
                     "optimizer.warmup_steps=9",
                     "optimizer.decay_start=11",
                     "optimizer.decay_end=12",
                     "optimizer.beta1=0.2",
                     "optimizer.beta2=0.3",
                     "optimizer.epsilon=13",
                     "optimizer.momentum=0.4",
                     "optimizer.weight_decay=14",
                     "optimizer.clip_norm=15",
                     "parallel.pipeline=1",
                     "parallel.data=16",
                     "parallel.microbatch_size=17",
                     "memory.device_budget=18",
                     "memory.chunk_size=19",
                     "checkpoint.every_steps=20",
                     "checkpoint.keep=21"});
  CHECK((run.directory == "d" && run.seed == 2 && run.allow_change == Words{"data.shuffle", "run.seed"}));
  CHECK((!run.deterministic && run.share_gpu && run.threads == 3 && run.scramble == 0U));
  CHECK((model.init_from == "i" && model.tokenizer == "t" && model.init_std == 4 && model.dropout == 0.1));
  CHECK((data.train == Words{"a.txt"} && data.validation == Words{"v", "w"} && data.sequence_length == 32));
  CHECK((train.steps == 10 && train.batch_size == 8 && train.evaluate_every == 5));
  CHECK((optimizer.learning_rate == 7 && optimizer.min_learning_rate == 6 && optimizer.warmup_steps == 9));
  CHECK((optimizer.decay_start == 11 && optimizer.decay_end == 12 && optimizer.beta1 == 0.2 && optimizer.beta2 == 0.3));
  CHECK((optimizer.epsilon == 13 && optimizer.momentum == 0.4 && optimizer.weight_decay == 14 &&
         optimizer.clip_norm == 15));
  CHECK((parallel.pipeline == 1 && parallel.data == 16 && !parallel.tensor && parallel.microbatch_size == 17));
  CHECK(
      (memory.device_budget == 18 && memory.chunk_size == 19 && checkpoint.every_steps == 20 && checkpoint.keep == 21));
  CHECK(settings_with({"parallel.tensor=1"}).parallel.tensor == 1);
}

TEST_CASE("the keys for life in a queue reach their fields", "[deck]") {
  const Settings plain = settings_with({});
  CHECK((!plain.run.time_limit && plain.run.stall_timeout == 600 && !plain.run.trace && plain.data.skip_steps.empty()));
  CHECK((plain.checkpoint.keep_every == 0 && !plain.checkpoint.keep_best && !plain.checkpoint.restart_from));
  const Settings set =
      settings_with({"run.time_limit=1h", "run.stall_timeout=5s", "run.trace=t", "checkpoint.keep_every=7",
                     "checkpoint.keep_best=yes", "checkpoint.restart_from=r"});
  CHECK((set.run.time_limit == 3600 && set.run.stall_timeout == 5 && set.run.trace == "t"));
  CHECK((set.checkpoint.keep_every == 7 && set.checkpoint.keep_best && set.checkpoint.restart_from == "r"));
}

TEST_CASE("ranges of steps include both ends", "[deck]") {
  CHECK(settings_with({"data.skip_steps=8100 - 8.2e3, 5"}).data.skip_steps == std::vector<Range>{{8100, 8201}, {5, 6}});
  CHECK(resolve(deck_with({"data.skip_steps=\"1e1-20,7-7\""})).at("data.skip_steps") == "10-20, 7");
  CHECK_ERROR(bad_input, settings_with({"data.skip_steps=9-8"}), "9-8 ends before it starts");
  CHECK_ERROR(bad_input, settings_with({"data.skip_steps=0-8"}), "steps from 1");
  for (const std::string text : {"5-", "-5", "1-2-3", "1..3"}) {
    CHECK_ERROR(bad_input, settings_with({"data.skip_steps=" + text}), "8100-8200");
  }
}

TEST_CASE("every keyword reaches its own enumerator", "[deck]") {
  CHECK(settings_with({"run.device=cpu"}).run.device == DeviceChoice::cpu);
  CHECK(settings_with({"run.device=CUDA"}).run.device == DeviceChoice::cuda);
  CHECK(settings_with({"run.precision=fp32"}).run.precision == Precision::fp32);
  CHECK(settings_with({"run.precision=bf16"}).run.precision == Precision::bf16);
  CHECK(settings_with({"data.format=text"}).data.format == DataFormat::text);
  CHECK(settings_with({"data.format=uint16"}).data.format == DataFormat::uint16);
  CHECK(settings_with({"data.format=uint32"}).data.format == DataFormat::uint32);
  CHECK(settings_with({"data.format=hdf5"}).data.format == DataFormat::hdf5);
  CHECK(settings_with({"data.format=llmc"}).data.format == DataFormat::llmc);
  CHECK(settings_with({"data.format=megatron"}).data.format == DataFormat::megatron);
  CHECK(settings_with({"data.packing=stream"}).data.packing == Packing::stream);
  CHECK(settings_with({"data.packing=documents"}).data.packing == Packing::documents);
  CHECK(settings_with({"optimizer.type=sgd"}).optimizer.kind == OptimizerKind::sgd);
  CHECK(settings_with({"optimizer.schedule=linear"}).optimizer.schedule == RateSchedule::linear);
  CHECK(settings_with({"optimizer.schedule=constant"}).optimizer.schedule == RateSchedule::constant);
}

TEST_CASE("overrides win, the later one last, and steps and epochs displace each other", "[deck]") {
  CHECK(settings_with({"train.steps=3", "TRAIN.Steps=4"}).train.steps == 4);
  CHECK(!settings_with({"run.threads=3", "run.threads=auto"}).run.threads);
  const TrainSettings train = settings_with({"train.epochs=0.5"}).train;
  CHECK((train.epochs == 0.5 && !train.steps));
  CHECK(settings_with({"train.epochs=none"}).train.steps == 10);
  CHECK(deck_with({"train.steps=3"}).origin("train.steps") == "command line");
  CHECK(deck_with({}).origin("train.steps") == "decks/my.ini:11");
  CHECK(deck_with({}).origin("run.seed") == "decks/my.ini");
}

TEST_CASE("keys are checked against each other", "[deck]") {
  CHECK_ERROR(bad_input, deck_of(std::string(small_deck) + "epochs = 1").settings(true), "my.ini:13", "my.ini:11",
              "one of the two");
  CHECK_ERROR(bad_input, settings_with({"train.epochs=1", "train.steps=1"}), "one of the two");
  CHECK_ERROR(bad_input, settings_with({"train.steps=none"}), "train.steps or train.epochs is missing");
  CHECK_ERROR(bad_input, deck_of("").settings(true),
              "data.sequence_length, data.train and train.batch_size are missing; the deck sets no key");
  CHECK(deck_of("", {"data.sequence_length=4"}).settings(false).train.batch_size == 1);
  CHECK_ERROR(bad_input, settings_with({"train.batch_size=65536", "data.sequence_length=32768"}), "2147483648 tokens");
  CHECK_ERROR(bad_input, settings_with({"optimizer.decay_start=5", "optimizer.decay_end=4"}), "decay_start (5)");
  CHECK_ERROR(bad_input, settings_with({"optimizer.warmup_steps=5", "optimizer.decay_end=4"}), "warmup_steps (5)");
  CHECK_ERROR(bad_input, own_architecture(deck_of("[model]\nlayers=1\nheads=1")),
              "model.family, model.width and model.vocab_size are missing");
  CHECK_ERROR(bad_input, architecture_with({"model.kv_heads=3"}), "command line", "must divide model.heads (4)");
  CHECK_ERROR(bad_input, architecture_with({"model.width=98"}), "my.ini:5", "must divide model.width (98)");
  CHECK_ERROR(bad_input, architecture_with({"model.width=100"}), "is 25", "even");
  CHECK_ERROR(bad_input, architecture_with({"model.family=gpt2", "model.kv_heads=2"}), "GPT-2 has as many");
  CHECK_ERROR(bad_input, architecture_with({"model.family=gpt2", "model.head_width=8"}), "width/heads (96/4)");
  CHECK_ERROR(bad_input, architecture_with({"model.context_length=31"}), "my.ini:9", "which is 31");
}

TEST_CASE("each family has its own default architecture", "[deck]") {
  CHECK(architecture_with({}) == Architecture{Family::llama, 2, 96, 4, 4, 24, 256, 256, 32, false, false, 1e4, 1e-5});
  CHECK(architecture_with({"model.family=gpt2", "model.rope_theta=5", "model.qkv_bias=on"}) ==
        Architecture{Family::gpt2, 2, 96, 4, 4, 24, 384, 256, 32, false, true, 1e4, 1e-5});
  CHECK(architecture_with({"model.width=4096"}).ffn_width == 11008);
  const Deck deck = deck_with({"model.width=98", "model.kv_heads=2", "model.head_width=6", "model.ffn_width=7",
                               "model.context_length=40", "model.qkv_bias=on", "model.tie_embeddings=on",
                               "model.rope_theta=5e5", "model.norm_epsilon=1e-6"});
  const Architecture expected{Family::llama, 2, 98, 4, 2, 6, 7, 256, 40, true, true, 5e5, 1e-6};
  CHECK(own_architecture(deck) == expected);
  CHECK(architecture_of(resolve(deck), layer_kinds()) == expected);
}

TEST_CASE("RoPE scaling and qk_norm are part of the architecture", "[deck]") {
  const Deck deck = deck_with(
      {"model.qk_norm=yes", "model.rope_scaling=llama3", "model.rope_factor=32", "model.rope_high_frequency_factor=5"});
  const Architecture model = own_architecture(deck);
  CHECK((model.qk_norm && model.rope_scaling == RopeScaling{RopeScaling::Kind::llama3, 32, 1, 5, 8192}));
  CHECK(architecture_of(resolve(deck), layer_kinds()) == model);
  CHECK(deck_with({}).architecture(model, "hf") == model);
  CHECK_ERROR(bad_input, deck_with({"model.rope_scaling=none"}).architecture(model, "hf"), "hf has llama3");
  CHECK_ERROR(bad_input, restart_with({}, resolve(deck)), "model.rope_factor changes from 32", "never");
  CHECK_ERROR(bad_input, architecture_with({"model.rope_scaling=linear"}), "model.rope_factor is missing");
  CHECK_ERROR(
      bad_input,
      architecture_with({"model.rope_scaling=llama3", "model.rope_factor=2", "model.rope_low_frequency_factor=4"}),
      "must be above");
}

TEST_CASE("a run from before data.packing stays a stream, job after job", "[deck]") {
  DeckValues stored = resolve(deck_with({}));
  stored.erase("data.packing");
  for (int job = 0; job < 2; ++job) {
    Deck deck = deck_with({});
    deck.inherit(stored, "old.h5");
    CHECK(deck.settings(true).data.packing == Packing::stream);
    CHECK(check_restart(stored, resolve(deck), {}, layer_kinds()).empty());
    CHECK_ERROR(bad_input, restart_with({"data.packing=documents"}, stored), "data.packing changes");
    stored = resolve(deck);
  }
}

TEST_CASE("a supplied architecture holds, unless the deck contradicts it", "[deck]") {
  Architecture supplied{Family::llama, 2, 96, 4, 2, 24, 100, 256, 2048, true, true, 5e5, 1e-6};
  CHECK(deck_with({"model.rope_theta=500000", "model.kv_heads=auto"}).architecture(supplied, "hf") == supplied);
  CHECK(deck_of("").architecture(supplied, "hf") == supplied);
  CHECK_ERROR(bad_input, deck_with({"model.qkv_bias=false"}).architecture(supplied, "hf"),
              "model.qkv_bias is false, but hf has true");
  CHECK_ERROR(bad_input, deck_with({"model.family=gpt2"}).architecture(supplied, "hf"), "hf has llama");
  CHECK_ERROR(bad_input, deck_with({"data.sequence_length=2049"}).architecture(supplied, "hf"), "2048 (hf)");
  supplied.layers = 1000000;
  CHECK_ERROR(bad_input, deck_of("").architecture(supplied, "hf"), "hf: model.layers", "to 4096");
}

TEST_CASE("a key without effect gets a warning", "[deck]") {
  const auto warnings = [](const Words& overrides) {
    return deck_with(overrides).warnings(architecture_with(overrides));
  };
  CHECK(
      warnings({"optimizer.momentum=0", "optimizer.beta1=0.8", "model.rope_theta=5", "data.skip_steps=10,12"}).empty());
  CHECK(warnings({"checkpoint.every_steps=10", "checkpoint.keep_every=10", "optimizer.decay_start=9"}).empty());
  for (const Words& overrides :
       std::vector<Words>{{"optimizer.momentum=0.9"},
                          {"optimizer.beta2=0.5", "optimizer.type=sgd"},
                          {"model.rope_theta=5", "model.family=gpt2"},
                          {"model.qk_norm=on", "model.family=gpt2"},
                          {"model.qkv_bias=off", "model.family=gpt2"},
                          {"data.skip_steps=11-20"},
                          {"parallel.sharding=megatron", "parallel.random_strategies=1"},
                          {"parallel.sequence_parallel=true", "parallel.sharding=solver"},
                          {"train.evaluate_every=11", "data.validation=v"},
                          {"checkpoint.every_steps=11"},
                          {"checkpoint.keep_every=11"},
                          {"optimizer.decay_start=10"},
                          {"model.rope_factor=2"},
                          {"model.rope_original_context=2", "model.rope_scaling=linear", "model.rope_factor=2"},
                          {"model.loss=mse"},
                          {"data.normalize=both"},
                          {"model.init_std=1", "model.init_from=a"},
                          {"train.evaluate_every=2"},
                          {"optimizer.decay_end=2", "optimizer.schedule=constant"},
                          {"run.scramble=1", "run.device=cuda"},
                          {"optimizer.min_learning_rate=1"},
                          {"run.allow_change=model.width"}}) {
    const Words found = warnings(overrides);
    REQUIRE(found.size() == 1);
    CHECK(found.front().starts_with("command line: " + overrides.front().substr(0, overrides.front().find('='))));
  }
}

TEST_CASE("a comment that may be the rest of a path is pointed out", "[deck]") {
  const auto comment_warnings = [](const std::string& line, const Words& overrides = {}) {
    return Deck::parse("[data]\n" + line, "a.ini", overrides, layer_kinds()).comment_warnings();
  };
  for (const char* line : {"train = my file #2.txt", "train = a.txt, my ;2/b c.txt"}) {
    REQUIRE(comment_warnings(line).size() == 1);
    CHECK(comment_warnings(line).front().starts_with("a.ini:2: "));
    CHECK(comment_warnings(line, {"data.train=b"}).empty());
  }
  for (const char* line : {"train = a # b", "train = a ## b", "train = a #", "train = 'a #2' #b", "shuffle = no #b"}) {
    CHECK(comment_warnings(line).empty());
  }
}

TEST_CASE("a restart may change only what the rules allow", "[deck]") {
  CHECK(restart_with({"optimizer.learning_rate=0.00030", "model.kv_heads=4", "checkpoint.every_time=0:30:00"}).empty());
  CHECK(restart_with({"train.steps=20"}) == Words{"train.steps changes from 10 to 20"});
  for (const std::string word :
       {"train.evaluate_every=2", "data.validation=v", "data.train=b", "data.format=text", "model.tokenizer=x",
        "run.precision=bf16", "parallel.data=2", "memory.chunk_size=1MiB"}) {
    CHECK(restart_with({word}).size() == 1);
  }
  for (const std::string key :
       {"run.seed", "model.init_std", "train.batch_size", "optimizer.learning_rate", "optimizer.decay_end"}) {
    CHECK_ERROR(bad_input, restart_with({key + "=3"}), key + " changes from", "run.allow_change=" + key);
    CHECK(restart_with({key + "=3", "run.allow_change=" + key}).size() == 1);
  }
  CHECK_ERROR(bad_input, restart_with({"run.seed=2", "data.shuffle=no", "run.allow_change=run.seed"}),
              "run.allow_change=run.seed,data.shuffle");
  CHECK_ERROR(bad_input, restart_with({"model.layers=3", "run.allow_change=model.layers"}), "from 2 to 3", "never");
}

TEST_CASE("a restart copes with decks stored by other versions", "[deck]") {
  DeckValues stored = resolve(deck_with({}));
  stored.erase("optimizer.clip_norm");
  stored["memory.later"] = "1";
  CHECK(restart_with({}, stored).empty());
  CHECK_ERROR(bad_input, restart_with({"optimizer.clip_norm=2"}, stored), "from 1 to 2");
  stored["model.later"] = "true";
  CHECK_ERROR(bad_input, restart_with({}, stored), "model.later", "newer version");
  CHECK_ERROR(bad_input, architecture_of({}, layer_kinds()), "checkpoint", "missing");
}

}  // namespace tessera::test
