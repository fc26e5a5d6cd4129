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
      layout_(model.states[mesh.device_of(rank)]),
      device_(device),
      executor_(executor) {
  for (size_t index = 0; index < model.graph.parameters.size(); ++index) {
    int64_t first = 0;
    for (const Piece& piece : model.graph.parameters[index].pieces) {
      tensors_.push_back({piece.name, piece.shape});
      locations_.push_back({&piece, index, first});
      first += element_count(piece.shape);
    }
  }
}

void ModelState::reset() {
  for (const Buffer& buffer : layout_.buffers) {
    device_.launch(kernels::Zero{.bytes = buffer.bytes, .out = Ref::at(executor_.address(buffer))},
                   buffer.pool == Pool::device ? compute_stream : host_stream);
  }
  for (size_t index = 0; index < layout_.constants.size(); ++index) {
    if (!layout_.constants[index]) continue;
    const Buffer& buffer = layout_.buffers[layout_.constants[index].slot];
    const std::vector<std::byte> data = model_.graph.constants[index].compute();
    device_.copy(executor_.address(buffer), data.data(), buffer.bytes, compute_stream);
    device_.synchronize();
  }
  device_.synchronize();
}

void ModelState::initialise(uint64_t seed) {
  constexpr int64_t staged_elements = int64_t{1} << 21;
  std::vector<float> values;
  for (size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
    const Piece& piece = *locations_[tensor].piece;
    const uint64_t key = random_key(seed, piece.name);
    const int64_t elements = element_count(piece.shape);
    for (int64_t first = 0; first < elements; first += staged_elements) {
      heartbeat("initialising the weights");
      const Range within = {first, std::min(first + staged_elements, elements)};
      values.assign(kept(tensor, within, rank_).size(), static_cast<float>(piece.constant));
      std::span<float> rest = values;
      for (const Range& run : piece.deviation > 0 ? held(tensor, within, rank_) : std::vector<Range>{}) {
        (piece.uniform ? fill_uniform : fill_normal)(key, piece.deviation, run.begin, rest.first(run.size()));
        rest = rest.subspan(run.size());
      }
      write(tensor, StateKind::weights, within, values);
    }
  }
}

std::vector<StateKind> ModelState::kinds() const {
  std::vector<StateKind> stored = {StateKind::weights};
  const std::vector<Chunk>& chunks = model_.chunk_layout.chunks;
  const auto trained = std::ranges::find(chunks, false, &Chunk::frozen) - chunks.begin();
  if (trained == std::ssize(chunks)) return stored;
  const ChunkBuffers& any = model_.states[model_.chunk_devices[trained].front()].chunks[trained];
  if (any.first_moment) stored.push_back(StateKind::first_moment);
  if (any.second_moment) stored.push_back(StateKind::second_moment);
  return stored;
}

bool ModelState::frozen(size_t tensor) const {
  return model_.graph.parameters[locations_[tensor].parameter].gradient == no_tensor;
}

ShardMap ModelState::map_of(size_t tensor, int rank) const {
  const size_t parameter = locations_[tensor].parameter;
  return {model_.graph.type(model_.graph.parameters[parameter].tensor), model_.parameter_shardings[parameter], mesh_,
          rank};
}

Range ModelState::shard_range(int chunk, int rank) const {
  if (!std::ranges::binary_search(model_.chunk_devices[chunk], mesh_.device_of(rank))) return {};
  const Chunk& own = model_.chunk_layout.chunks[chunk];
  return share(own.elements, own.ranks, mesh_.position(own.replicas, rank));
}

Range ModelState::kept(size_t tensor, Range within, int rank) const {
  const Location& location = locations_[tensor];
  const auto [chunk, first] = model_.chunk_layout.places[location.parameter];
  const Range shard = shard_range(chunk, rank);
  if (shard.end <= first) return {};
  const ShardMap map = map_of(tensor, rank);
  return intersect({shard.begin - first, shard.end - first},
                   {map.held_before(location.first + within.begin), map.held_before(location.first + within.end)});
}

std::vector<Range> ModelState::held(size_t tensor, Range within, int rank) const {
  const Range part = kept(tensor, within, rank);
  std::vector<Range> runs = part.empty() ? std::vector<Range>{} : map_of(tensor, rank).runs(part);
  for (Range& run : runs) run = {run.begin - locations_[tensor].first, run.end - locations_[tensor].first};
  return runs;
}

bool ModelState::repeats(size_t tensor, int rank) const {
  const std::vector<int>& devices =
      model_.chunk_devices[model_.chunk_layout.places[locations_[tensor].parameter].chunk];
  return std::ranges::binary_search(std::span(devices).subspan(1), mesh_.device_of(rank));
}

std::byte* ModelState::address(size_t tensor, StateKind kind, Range within, int64_t count) const {
  const Range part = kept(tensor, within, rank_);
  if (part.size() != count) {
    fail("rank {} holds {} of elements {} to {} of {}, not {}", rank_, part.size(), within.begin, within.end,
         tensors_[tensor].name, count);
  }
  const auto [chunk, first] = model_.chunk_layout.places[locations_[tensor].parameter];
  const ChunkBuffers& own = layout_.chunks[chunk];
  const Ref& moment = kind == StateKind::first_moment ? own.first_moment : own.second_moment;
  const Buffer& buffer = layout_.buffers.at((kind == StateKind::weights ? own.master : moment).slot);
  return executor_.address(buffer) + (first + part.begin - shard_range(chunk, rank_).begin) * sizeof(float);
}

void ModelState::read(size_t tensor, StateKind kind, Range within, std::span<float> values) const {
  if (values.empty()) return;
  const int64_t count = std::ssize(values);
  device_.copy(values.data(), address(tensor, kind, within, count), count * size_of(DType::f32), to_host_stream);
  device_.synchronize();
}

void ModelState::write(size_t tensor, StateKind kind, Range within, std::span<const float> values) {
  if (values.empty()) return;
  const int64_t count = std::ssize(values);
  device_.copy(address(tensor, kind, within, count), values.data(), count * size_of(DType::f32), to_device_stream);
  device_.synchronize();
}

}  // namespace tessera
