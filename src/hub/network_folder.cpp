#include "network_folder.hpp"

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "safetensors_weights.hpp"
#include "tessera/core/json.hpp"
#include "tessera/data/normalization_file.hpp"
#include "tessera/hub/trained_values.hpp"
#include "tessera/models/model.hpp"

namespace tessera {
namespace {

constexpr std::string_view alias_prefix = "alias:";

// The file was checked when the run began.
void add_unused_tensors(const std::string& file, StoredWeights& weights) {
  uint64_t length = 0;
  std::memcpy(&length, file.data(), std::min(sizeof length, file.size()));
  nlohmann::json header = parse_json_object(file.substr(sizeof length, length), unused_file);
  const nlohmann::json notes = header["__metadata__"];
  header.erase("__metadata__");
  for (const auto& [name, entry] : header.items()) {
    const auto [begin, end] = entry.at("data_offsets").get<std::array<size_t, 2>>();
    weights.emplace(name,
                    StoredWeight{.shape = entry.at("shape").get<Shape>(),
                                 .dtype = entry.at("dtype").get<std::string>(),
                                 .verbatim = in_memory(file.substr(sizeof length + length + begin, end - begin))});
  }
  for (const auto& [key, source] : notes.items()) {
    const auto found = source.is_string() ? weights.find(source.get<std::string>()) : weights.end();
    if (key.starts_with(alias_prefix) && found != weights.end())
      weights.emplace(key.substr(alias_prefix.size()), found->second);
  }
}

StoredWeight as_counter(const StoredWeight& weight) {
  float count = 0;
  weight.read(0, {&count, 1});
  const auto bytes = same_bits<std::array<char, sizeof(int64_t)>>(static_cast<int64_t>(std::llround(count)));
  return {.dtype = "I64", .verbatim = in_memory({bytes.begin(), bytes.end()})};
}

std::vector<Piece> pieces_of(const Architecture& model) {
  const Graph graph = build_model({.architecture = model, .samples = 1, .sequence = 1});
  std::vector<Piece> pieces;
  pieces.reserve(graph.parameters.size());
  for (const Parameter& parameter : graph.parameters) pieces.push_back(parameter.pieces.front());
  for (const StateTensor& state : graph.states) {
    if (state.stored) pieces.push_back(*state.stored);
  }
  return pieces;
}

}  // namespace

std::set<std::string> unused_tensors_in(const std::filesystem::path& folder) {
  std::set<std::string> names;
  if (!std::filesystem::exists(folder / unused_file)) return names;
  const SafetensorsFile file(folder / unused_file);
  for (const auto& [name, entry] : file.entries()) names.insert(name);
  for (const auto& [key, source] : file.metadata()) {
    if (key.starts_with(alias_prefix)) names.insert(key.substr(alias_prefix.size()));
  }
  return names;
}

ModelFiles export_network(const Architecture& model, const CheckpointHeader& header,
                          const std::filesystem::path& checkpoint, StoredWeights& weights) {
  ModelFiles files{{network_file, network_as_deck(model)}};
  if (const Normalization scales = normalization_to_export(header, checkpoint); scales != Normalization{})
    files[normalization_file] = normalization_to_json(scales);
  StoredWeights constants;
  for (const Piece& piece : pieces_of(model)) {
    const auto found = weights.find(piece.name);
    if (found == weights.end()) refuse("{}: lacks tensor {}, which its deck implies", checkpoint.string(), piece.name);
    switch (piece.form) {
      case Piece::Form::complex: found->second.dtype = "C64"; break;
      case Piece::Form::counter: found->second = as_counter(found->second); break;
      case Piece::Form::nothing: constants.insert(weights.extract(found)); break;
      case Piece::Form::real: break;
    }
  }
  if (!constants.empty()) {
    write_safetensors(constants, DType::f32, {}, [&](std::span<const std::byte> bytes) {
      files[constants_file].append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    });
  }
  if (header.model_files.contains(unused_file))
    add_unused_tensors(files[unused_file] = header.model_files.at(unused_file), weights);
  return files;
}

}  // namespace tessera
