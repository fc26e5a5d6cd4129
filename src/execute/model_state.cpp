#include "tessera/execute/model_state.hpp"

#include <algorithm>

#include "tessera/core/progress.hpp"
#include "tessera/core/random.hpp"

namespace tessera {
namespace {

// Like fill_normal: elements `first` onwards of the endless sequence that belongs to `key`.
void fill_uniform(uint64_t key, double bound, int64_t first, std::span<float> values) {
  RandomWords bits{};
  for (int64_t element = first; element < first + std::ssize(values); ++element) {
    if (element == first || element % 4 == 0) bits = random_words(key, element / 4, 0);
    values[element - first] = static_cast<float>(bound * ((bits.word[element % 4] + 0.5) * 0x1p-31 - 1));
  }
}

}  // namespace

ModelState::ModelState(const CompiledModel& model, const Mesh& mesh, int rank, Device& device, const Executor& executor)
    : model_(model),
      mesh_(mesh),
      rank_(rank),
      layout_(model.states[mesh.pipeline_rank_of(rank)]),
      device_(device),
      executor_(executor) {
  const auto add = [&](const Location& location) {
    tensors_.push_back({location.piece->name, location.piece->shape});
    locations_.push_back(location);
  };
  for (size_t index = 0; index < model.graph.parameters.size(); ++index) {
    const Parameter& parameter = model.graph.parameters[index];
    int64_t first = 0;
    for (const Piece& piece : parameter.pieces) {
      add({&piece, parameter.tensor, first, model.chunk_layout.places[index]});
      first += element_count(piece.shape);
    }
  }
  for (const StateTensor& state : model.graph.states) {
    if (state.stored) add({&*state.stored, state.tensor});
  }
}

void ModelState::reset() {
  for (const Buffer& buffer : layout_.buffers) {
    device_.launch(kernels::Zero{.bytes = buffer.bytes, .out = Ref::at(executor_.address(buffer))},
                   buffer.pool == Pool::device ? compute_stream : host_stream);
  }
  for (const Constant& constant : model_.graph.constants) {
    const Ref port = port_of(constant.tensor, rank_);
    if (!port) continue;
    const Buffer& buffer = layout_.buffers[port.slot];
    const std::vector<std::byte> data = constant.compute();
    device_.copy(executor_.address(buffer), data.data(), buffer.bytes, compute_stream);
    device_.synchronize();
  }
  device_.synchronize();
}

void ModelState::initialise(uint64_t seed, const std::function<bool(const std::string&)>& is_wanted) {
  constexpr int64_t staged_elements = int64_t{1} << 21;
  std::vector<float> values;
  for (size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
    const Piece& piece = *locations_[tensor].piece;
    if (is_wanted && !is_wanted(piece.name)) continue;
    const uint64_t key = random_key(seed, piece.name);
    const int64_t elements = element_count(piece.shape);
    for (int64_t first = 0; first < elements; first += staged_elements) {
      heartbeat("initialising the weights");
      const Range within = {first, std::min(first + staged_elements, elements)};
      values.assign(kept(tensor, within, rank_).size(), static_cast<float>(piece.constant));
      std::span<float> rest = values;
      for (const Range& run : piece.deviation > 0 ? held(tensor, within, rank_) : std::vector<Range>{}) {
        (piece.uniform ? fill_uniform : fill_normal)(key, piece.deviation, run.begin, rest.first(run.size()));
        for (float& value : rest.first(piece.constant != 0 ? run.size() : 0))
          value += static_cast<float>(piece.constant);
        rest = rest.subspan(run.size());
      }
      write(tensor, weights_slot, within, values);
    }
  }
}

std::vector<std::string> ModelState::slots() const {
  std::vector<std::string> all = {weights_slot};
  for (const std::vector<std::string>& own : model_.chunk_slots)
    std::ranges::copy_if(own, std::back_inserter(all),
                         [&](const std::string& slot) { return std::ranges::count(all, slot) == 0; });
  return all;
}

bool ModelState::has(size_t tensor, const std::string& slot) const {
  const std::optional<ChunkOffset>& place = locations_[tensor].place;
  return slot == weights_slot || (place && std::ranges::count(model_.chunk_slots[place->chunk], slot) > 0);
}

bool ModelState::in_base(size_t tensor) const {
  const std::optional<ChunkOffset>& place = locations_[tensor].place;
  return place && model_.chunk_layout.chunks[place->chunk].group == ParameterGroup::base;
}

DType ModelState::stored_type(size_t tensor) const {
  return in_base(tensor) ? model_.graph.type(locations_[tensor].whole).dtype : DType::f32;
}

ShardMap ModelState::map_of(size_t tensor, int rank) const {
  const TensorId whole = locations_[tensor].whole;
  return {model_.graph.type(whole), model_.shardings[whole], mesh_, rank};
}

Ref ModelState::port_of(TensorId tensor, int rank) const {
  return model_.states[mesh_.pipeline_rank_of(rank)].ports[model_.ports.places.at(tensor).buffer];
}

Range ModelState::stored_range(size_t tensor, int rank) const {
  const Location& location = locations_[tensor];
  if (!location.place) return {0, port_of(location.whole, rank) ? INT64_MAX : 0};
  const auto [chunk, first] = *location.place;
  if (!std::ranges::binary_search(model_.chunk_pipeline_ranks[chunk], mesh_.pipeline_rank_of(rank))) return {};
  const Chunk& own = model_.chunk_layout.chunks[chunk];
  const Range shard = share(own.elements, own.ranks, mesh_.position(own.replicas, rank));
  return {shard.begin - first, shard.end - first};
}

Range ModelState::kept(size_t tensor, Range within, int rank) const {
  const Range stored = stored_range(tensor, rank);
  if (stored.end <= 0) return {};
  const ShardMap map = map_of(tensor, rank);
  const int64_t first = locations_[tensor].first;
  return intersect(stored, {map.held_before(first + within.begin), map.held_before(first + within.end)});
}

std::vector<Range> ModelState::held(size_t tensor, Range within, int rank) const {
  const Range part = kept(tensor, within, rank);
  std::vector<Range> runs = part.empty() ? std::vector<Range>{} : map_of(tensor, rank).runs(part);
  for (Range& run : runs) run = {run.begin - locations_[tensor].first, run.end - locations_[tensor].first};
  return runs;
}

bool ModelState::repeats(size_t tensor, int rank) const {
  const Location& location = locations_[tensor];
  if (!location.place)
    return mesh_.position(axes_with(model_.shardings[location.whole], Layout::Kind::replicated, mesh_), rank) != 0;
  const std::vector<int>& holders = model_.chunk_pipeline_ranks[location.place->chunk];
  return std::ranges::binary_search(std::span(holders).subspan(1), mesh_.pipeline_rank_of(rank));
}

std::byte* ModelState::address(size_t tensor, const std::string& slot, Range within, int64_t count) const {
  const Range part = kept(tensor, within, rank_);
  if (part.size() != count) {
    fail("rank {} holds {} of elements {} to {} of {}, not {}", rank_, part.size(), within.begin, within.end,
         tensors_[tensor].name, count);
  }
  const Buffer& buffer = layout_.buffers.at(buffer_of(tensor, slot).slot);
  return executor_.address(buffer) + (part.begin - stored_range(tensor, rank_).begin) * size_of(stored_type(tensor));
}

Ref ModelState::buffer_of(size_t tensor, const std::string& slot) const {
  const Location& location = locations_[tensor];
  if (!location.place) return port_of(location.whole, rank_);
  const ChunkBuffers& own = layout_.chunks[location.place->chunk];
  if (slot == weights_slot) return in_base(tensor) ? own.shard : own.master;
  const std::vector<std::string>& names = model_.chunk_slots[location.place->chunk];
  return own.slots.at(std::ranges::find(names, slot) - names.begin());
}

void ModelState::read(size_t tensor, const std::string& slot, Range within, std::span<float> values) const {
  if (values.empty()) return;
  const int64_t count = std::ssize(values);
  const DType type = stored_type(tensor);
  std::vector<BFloat16> narrow(is_bf16(type) ? count : 0);
  void* to = is_bf16(type) ? static_cast<void*>(narrow.data()) : values.data();
  device_.copy(to, address(tensor, slot, within, count), count * size_of(type), to_host_stream);
  device_.synchronize();
  std::ranges::transform(narrow, values.begin(), [](BFloat16 value) { return static_cast<float>(value); });
}

void ModelState::write(size_t tensor, const std::string& slot, Range within, std::span<const float> values) {
  if (values.empty()) return;
  const int64_t count = std::ssize(values);
  const DType type = stored_type(tensor);
  const std::vector<BFloat16> narrow(values.begin(), is_bf16(type) ? values.end() : values.begin());
  const void* from = is_bf16(type) ? static_cast<const void*>(narrow.data()) : values.data();
  device_.copy(address(tensor, slot, within, count), from, count * size_of(type), to_device_stream);
  device_.synchronize();
}

}  // namespace tessera
