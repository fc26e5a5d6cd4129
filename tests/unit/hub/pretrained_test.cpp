#include "tessera/hub/pretrained.hpp"

#include "catch.hpp"
#include "checkpoint/fake_state.hpp"
#include "hub/safetensors.hpp"
#include "tessera/data/normalization_file.hpp"
#include "tessera/hub/export.hpp"
#include "tessera/models/layers.hpp"

namespace tessera::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

template <class Value>
std::string bytes_of(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

std::string framed(const std::string& header, const std::string& data) {
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

struct Raw {
  std::string name, dtype, shape, data;
};

Raw pair_named(const std::string& name) { return {name, "F32", "[2]", bytes_of<float>({1, 2})}; }

std::string safetensors_of(const std::vector<Raw>& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})", data;
  for (const Raw& tensor : tensors) {
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", tensor.name, tensor.dtype,
                          tensor.shape, data.size(), data.size() + tensor.data.size());
    data += tensor.data;
  }
  return framed(header + "}", data);
}

FakeState load(const fs::path& source, const std::vector<StoredTensor>& tensors) {
  FakeState state(tensors, {weights_slot});
  load_pretrained_weights({.init_from = source}, {}, Graph(1, "model"), Family::llama, state, Job::world());
  return state;
}

TEST_CASE("shards of mixed types load as their index says", "[hub]") {
  const SharedDirectory folder;
  const std::vector<StoredTensor> tensors{{"a", {2}}, {"b", {2, 3}}, {"c", {2}}};
  const Raw halves{"b", "F16", "[2,3]", bytes_of<uint16_t>({0x3c00, 0xc100, 0x7bff, 0x0001, 0x83ff, 0x0400})};
  write_file_atomically(folder / "1", safetensors_of({pair_named("a")}));
  write_file_atomically(folder / "2", safetensors_of({halves}));
  write_file_atomically(folder / "3", safetensors_of({{"c", "BF16", "[2]", bytes_of<uint16_t>({0x3f81, 0xc2f7})}}));
  write_file_atomically(folder / "stray.safetensors", "not read");
  const auto index = [&](const std::string& map) {
    write_file_atomically(folder / weights_index_file, R"({"weight_map":{)" + map + "}}");
  };
  index(R"("a":"1","b":"2","c":"3")");
  const FakeState state = load(folder.path(), tensors);
  CHECK(state.values(0) == std::vector<float>{1, 2});
  CHECK(state.values(1) == std::vector<float>{1, -2.5, 65504, 0x1p-24, -1023 * 0x1p-24, 0x1p-14});
  CHECK(state.values(2) == std::vector<float>{1.0078125, -123.5});

  index(R"("a":"1","b":"2","c":"4")");
  CHECK_ERROR(bad_input, load(folder.path(), tensors), "/4: cannot be read");
  index(R"("a":"1","b":"2","c":"2")");
  CHECK_ERROR(bad_input, load(folder.path(), tensors), "/2: lacks tensor c");
  index(R"("a":"2","b":"1","c":"3")");
  CHECK_ERROR(bad_input, load(folder.path(), tensors), "/1: holds tensor a");
  index(R"("a":"1","b":"2")");
  CHECK_ERROR(bad_input, load(folder.path(), tensors), "index.json: lacks tensor c");
  index(R"("a":"../1")");
  CHECK_ERROR(bad_input, load(folder.path(), tensors), "not a file name in this folder");
}

TEST_CASE("a tensor larger than the staging loads in pieces, into any sharding", "[hub][ranks]") {
  const SharedDirectory folder;
  Job::world().on_first_rank([&] {
    std::vector<float> whole(size_t{1100} * 999);
    for (int64_t at = 0; at < std::ssize(whole); ++at) whole[at] = FakeState::pattern(0, weights_slot, at);
    write_file_atomically(folder / single_weights_file, safetensors_of({{"a", "F32", "[1100,999]", bytes_of(whole)}}));
  });
  for (const unsigned seed : {1, 2}) {
    FakeState state({{"a", {1100, 999}}}, {weights_slot}, seed);
    load_pretrained_weights({.init_from = folder.path()}, {}, Graph(1, "model"), Family::llama, state, Job::world());
    CHECK(state.is_filled());
  }
}

TEST_CASE("only the model's own tensors and known buffers are accepted", "[hub]") {
  const SharedDirectory folder;
  const auto load_from = [&](const std::vector<Raw>& stored) {
    write_file_atomically(folder / single_weights_file, safetensors_of(stored));
    return load(folder.path(), {{"transformer.h.0.attn.c_attn.bias", {2}}}).values(0);
  };
  const Raw bias = pair_named("h.0.attn.c_attn.bias");
  CHECK(load_from({bias,
                   {"h.0.attn.bias", "BOOL", "[3]", "\1\1\1"},
                   pair_named("h.0.attn.masked_bias"),
                   pair_named("lm_head.weight"),
                   pair_named("model.layers.0.self_attn.rotary_emb.inv_freq")}) == std::vector<float>{1, 2});
  CHECK_ERROR(bad_input, load_from({bias, pair_named("score.weight")}), "model.safetensors: tensor score.weight");
  CHECK_ERROR(bad_input, load_from({bias, pair_named("transformer." + bias.name)}), "a second time");
  CHECK_ERROR(bad_input, load_from({}), "model.safetensors: lacks tensor transformer.h.0.attn.c_attn.bias");
  CHECK_ERROR(bad_input, load_from({{bias.name, "F32", "[1,2]", bias.data}}), "shape [1, 2]", "implies [2]");
  CHECK_ERROR(bad_input, load_from({{bias.name, "I8", "[2]", "ab"}}), "is I8");
  CHECK_ERROR(bad_input, load_from({{bias.name, "F16", "[2]", bytes_of<uint16_t>({0, 0xfc00})}}), "element 1", "-inf");
}

TEST_CASE("a tied table loads under either name, and a model saved without its head loads too", "[hub]") {
  const SharedDirectory folder;
  for (const std::vector<Raw>& stored :
       std::vector<std::vector<Raw>>{{pair_named("lm_head.weight")},
                                     {pair_named("embed_tokens.weight")},
                                     {pair_named("lm_head.weight"), pair_named("model.embed_tokens.weight")}}) {
    write_file_atomically(folder / single_weights_file, safetensors_of(stored));
    CHECK(load(folder.path(), {{"model.embed_tokens.weight", {2}}}).values(0) == std::vector<float>{1, 2});
  }
}

TEST_CASE("a head is tied only if it equals the embedding", "[hub]") {
  const SharedDirectory folder;
  write_file_atomically(folder / "config.json", R"({"model_type":"gpt2"})");
  CHECK(read_pretrained_architecture(folder.path()).tie_embeddings);
  const auto tied_with_head = [&](const std::vector<float>& head) {
    write_file_atomically(folder / single_weights_file,
                          safetensors_of({pair_named("wte.weight"), {"lm_head.weight", "F32", "[2]", bytes_of(head)}}));
    return read_pretrained_architecture(folder.path()).tie_embeddings;
  };
  CHECK(tied_with_head({1, 2}));
  CHECK(!tied_with_head({1, 3}));
  CHECK_ERROR(bad_input, load(folder.path(), {{"transformer.wte.weight", {2}}}), "lm_head.weight differs");
}

TEST_CASE("a part of an adapter is never passed over, alone or beside a model", "[hub]") {
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"}) {
    const SharedDirectory folder;
    write_file_atomically(folder / name, "{}");
    CHECK_ERROR(bad_input, supplied_architecture({.init_from = folder.path()}, true), "adapter");
    write_file_atomically(folder / "config.json", R"({"model_type":"gpt2"})");
    CHECK_ERROR(bad_input, supplied_architecture({.init_from = folder.path()}, false), "adapter_config.json");
  }
}

TEST_CASE("config.json may name weights only in its own folder", "[hub]") {
  const SharedDirectory folder;
  write_file_atomically(folder / single_weights_file, "stale");
  write_file_atomically(folder / "new.safetensors.index.json", R"({"weight_map":{"a":"1"}})");
  write_file_atomically(folder / "1", safetensors_of({pair_named("a")}));
  const auto load_named = [&](const std::string& value) {
    write_file_atomically(folder / "config.json", R"({"transformers_weights":)" + value + "}");
    return load(folder.path(), {{"a", {2}}}).values(0);
  };
  CHECK(load_named(R"("new.safetensors.index.json")") == std::vector<float>{1, 2});
  for (const char* value : {R"("a/../../b.safetensors")", R"("/b.safetensors")", R"("adapter_model.bin")", "3"}) {
    CHECK_ERROR(bad_input, load_named(value), "transformers_weights is");
  }
}

TEST_CASE("a malformed safetensors file is refused", "[hub]") {
  const SharedDirectory folder;
  const auto open = [&](const std::string& contents) {
    write_file_atomically(folder / "file", contents);
    const SafetensorsFile file(folder / "file");
  };
  const std::string sound = safetensors_of({pair_named("a")});
  for (const size_t length : {size_t{0}, size_t{7}, size_t{20}, sound.size() - 1}) {
    CHECK_ERROR(bad_input, open(sound.substr(0, length)), "cut short");
  }
  CHECK_ERROR(bad_input, open(sound + "x"), "1 bytes after");
  CHECK_ERROR(bad_input, open(std::string(16, '\xff')), "claims a header");
  CHECK_ERROR(bad_input, open("version https://git-lfs.github.com/spec/v1"), "Git LFS");
  CHECK_ERROR(bad_input, open(framed("{", "")), "not valid JSON");
  CHECK_ERROR(bad_input, open(framed("[]", "")), "not a JSON object");
  CHECK_ERROR(bad_input, open(framed(std::string(100000, '['), "")), "nested");
  CHECK_ERROR(bad_input, open(framed(R"({"a":3})", "")), "tensor a has no dtype");
  const auto entry = [&](const std::string& shape, const std::string& offsets) {
    open(framed(fmt::format(R"({{"a":{{"dtype":"F32","shape":{},"data_offsets":{}}}}})", shape, offsets), "12345678"));
  };
  entry("[2]", "[0,8]");
  CHECK_ERROR(bad_input, entry("[-2]", "[0,8]"), "list of sizes");
  CHECK_ERROR(bad_input, entry("[2]", "[0,18446744073709551615]"), "list of sizes");
  CHECK_ERROR(bad_input, entry("[2]", "[8,0]"), "a start and an end");
  CHECK_ERROR(bad_input, entry("[3]", "[0,8]"), "does not fit shape [3]");
  CHECK_ERROR(bad_input, entry("[4294967296,4294967296]", "[0,0]"), "does not fit");
  CHECK_ERROR(bad_input, entry("[1]", "[4,8]"), "gap");
}

TEST_CASE("a source that is no usable folder says what would work", "[hub]") {
  const SharedDirectory folder;
  CHECK_ERROR(bad_input, read_pretrained_architecture("openai-community/gpt2"), "model.init_from", "download");
  CHECK_ERROR(bad_input, read_pretrained_architecture(folder.path()), "has no config.json");
  CHECK_ERROR(bad_input, supplied_architecture({.init_from = folder.path()}, false), "has no config.json");
  CHECK(!supplied_architecture({.init_from = folder.path()}, true));
  write_file_atomically(folder / "pytorch_model.bin", "pickle");
  CHECK_ERROR(bad_input, load(folder.path(), {}), "pytorch_model.bin", "save_pretrained");
  CHECK_ERROR(bad_input, read_pretrained_architecture(folder / "pytorch_model.bin"), "HDF5");
  CHECK_ERROR(bad_input, read_model_files({.tokenizer = folder.path()}), "model.tokenizer", "no tokenizer files");
}

TEST_CASE("model.tokenizer replaces the whole of the source's tokenizer", "[hub]") {
  const SharedDirectory source, tokenizer;
  for (const char* name : {"config.json", "vocab.json", "README.md"}) write_file_atomically(source / name, "source");
  for (const char* name : {"config.json", "tokenizer.json"}) write_file_atomically(tokenizer / name, "other");
  CHECK(read_model_files({}).empty());
  CHECK(read_model_files({source.path()}) == ModelFiles{{"config.json", "source"}, {"vocab.json", "source"}});
  CHECK(read_model_files({source.path(), tokenizer.path()}) ==
        ModelFiles{{"config.json", "source"}, {"tokenizer.json", "other"}});
}

TEST_CASE("normalization.json reads back exactly, and a damaged one is refused", "[hub]") {
  const SharedDirectory folder;
  CHECK(!read_pretrained_normalization(folder.path()));
  const Normalization scales{.targets = {{1e9 + 0.1, 1.0 / 3}, {-2, 0}}};
  write_file_atomically(folder / normalization_file, normalization_to_json(scales));
  CHECK(read_pretrained_normalization(folder.path()) == scales);
  for (const std::string side :
       {"3", R"({"mean":[1]})", R"({"mean":[1],"deviation":[1,2]})", R"({"mean":[1],"deviation":[-1]})"}) {
    write_file_atomically(folder / normalization_file, R"({"inputs":)" + side + "}");
    CHECK_ERROR(bad_input, read_pretrained_normalization(folder.path()), "normalization.json: inputs");
  }
}

struct Exportable {
  fs::path save(const ModelFiles& files) const {
    CheckpointHeader header = sample_header(1);
    header.model_files = files;
    return save_checkpoint(run.path(), header, state, {}, Job::world());
  }

  SharedDirectory run;
  FakeState state = FakeState({{"b", {3, 5}}, {"a", {5}}}, {weights_slot}).fill();
  fs::path folder = run / "new/export";
};

TEST_CASE("an export loads again, exactly in fp32 and rounded to nearest even in bf16", "[hub]") {
  Exportable model;
  // Ties go down to 1 and up to 1 + 2^-6; the others go to the nearer neighbour.
  model.state.write(1, weights_slot, {0, 5}, std::vector<float>{0x1.01p0, 0x1.03p0, 0x1.010002p0, -0x1.02fffep0, 0});
  const fs::path checkpoint = model.save({});
  export_model(checkpoint, model.folder);
  for (const fs::path& source : {model.folder, checkpoint}) {
    const FakeState loaded = load(source, model.state.tensors());
    CHECK(loaded.values(0) == model.state.values(0));
    CHECK(loaded.values(1) == model.state.values(1));
    CHECK(read_pretrained_architecture(source) == architecture_of(sample_header(1).deck, layer_kinds()));
  }
  export_model(checkpoint, model.folder, {DType::bf16});
  CHECK(load(model.folder, model.state.tensors()).values(1) == std::vector<float>{1, 0x1.04p0, 0x1.02p0, -0x1.02p0, 0});
  CHECK(SafetensorsFile(model.folder / single_weights_file).metadata().at("format") == "pt");
}

TEST_CASE("an export writes named templates in its own folder only", "[hub]") {
  const Exportable model;
  const fs::path templates = model.folder / "additional_chat_templates";
  const fs::path checkpoint =
      model.save({{"tokenizer.json", "{}"}, {"additional_chat_templates/a %20\xff.jinja", "a"}});
  for (int turn = 0; turn < 2; ++turn) export_model(checkpoint, model.folder);
  CHECK(names_in(templates) == Names{"a %20\xff.jinja"});
  write_file_atomically(templates / "tool_use.jinja", "theirs");
  CHECK_ERROR(bad_input, export_model(checkpoint, model.folder), "tool_use.jinja, which is not from");
  fs::remove_all(templates);
  fs::create_directory_symlink(model.run.path(), templates);
  CHECK_ERROR(bad_input, export_model(checkpoint, model.folder), "additional_chat_templates, which");
}

TEST_CASE("an export replaces an earlier one and nothing else", "[hub]") {
  const Exportable model;
  export_model(model.save({{"vocab.json", "old"}, {"run.sh", "not a model file"}}), model.folder);
  write_file_atomically(model.folder / "README.md", "mine");
  const fs::path checkpoint = model.save({{"tokenizer.json", "new"}});
  export_model(checkpoint, model.folder);
  const Names exported{"README.md", "config.json", "model.safetensors", "tokenizer.json"};
  CHECK(names_in(model.folder) == exported);
  CHECK(read_file(model.folder / "tokenizer.json") == "new");

  SECTION("files of another model are refused") {
    for (const char* name : {weights_index_file, "pytorch_model.bin", "vocab.json", "chat_template.jinja",
                             "generation_config.json", "additional_chat_templates"}) {
      write_file_atomically(model.folder / name, "theirs");
      CHECK_ERROR(bad_input, export_model(checkpoint, model.folder), name, "not from a Tessera export");
      fs::remove(model.folder / name);
    }
  }
  SECTION("weights that another program has saved over it are refused") {
    write_file_atomically(model.folder / single_weights_file, safetensors_of({pair_named("a")}));
    CHECK_ERROR(bad_input, export_model(checkpoint, model.folder), "model.safetensors");
  }
  SECTION("a damaged checkpoint leaves it as it was") {
    const std::string weights = read_file(model.folder / single_weights_file);
    damage_weights(checkpoint);
    CHECK_ERROR(bad_input, export_model(checkpoint, model.folder, {DType::bf16}), "/parameters/b is damaged");
    CHECK((read_file(model.folder / single_weights_file) == weights));
  }
  CHECK(names_in(model.folder) == exported);
}

}  // namespace
}  // namespace tessera::test
