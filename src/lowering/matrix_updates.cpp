// Updates that need whole matrices. The ranks that share a chunk run one program, so they take as many chunks of one
// layout as there are ranks, and an all-to-all gives each of them one whole chunk to work on.
#include <algorithm>
#include <tuple>

#include "state_writer.hpp"
#include "tessera/sharding/shard.hpp"

namespace tessera::lowering {

Sharding with_whole_matrices(const Parameter& parameter, Sharding sharding) {
  const bool stacked = !parameter.pieces.front().matrix.empty();
  for (Layout& layout : sharding) layout = stacked && layout.splits(0) ? layout : Layout::replicated();
  return sharding;
}

std::vector<Shape> matrices_in(const Parameter& parameter, const Sharding& sharding, const Mesh& mesh) {
  std::vector<Shape> shapes;
  for (const Piece& piece : parameter.pieces) {
    const int64_t count = element_count(piece.shape) / element_count(piece.matrix_shape());
    shapes.insert(shapes.end(), count / mesh.size(axes_splitting(sharding, 0)), piece.matrix_shape());
  }
  return shapes;
}

void StateWriter::update_matrices(const std::vector<int>& chunks) {
  const CompiledModel& model = context_.model;
  std::vector<std::vector<size_t>> parameters(state_.chunks.size());
  for (size_t index = 0; index < model.graph.parameters.size(); ++index)
    parameters[model.chunk_layout.places[index].chunk].push_back(index);

  using ChunkForm = std::tuple<std::vector<int>, std::vector<Sharding>, std::vector<Shape>>;
  std::map<ChunkForm, size_t> open_rounds;
  std::vector<std::vector<int>> rounds;  // In the order of their first chunks, on which pipeline ranks agree.
  for (const int chunk : chunks) {
    ChunkForm form{model.chunk_pipeline_ranks[chunk], {}, {}};
    auto& [holders, shardings, shapes] = form;
    for (const size_t index : parameters[chunk]) {
      const Parameter& parameter = model.graph.parameters[index];
      shardings.push_back(context_.sharded.shardings[parameter.tensor]);
      shapes.push_back({std::ssize(parameter.pieces)});
      for (const Piece& piece : parameter.pieces) shapes.insert(shapes.end(), {piece.shape, piece.matrix});
    }
    size_t& round = open_rounds.try_emplace(form, rounds.size()).first->second;
    if (round < rounds.size() && std::ssize(rounds[round]) == chunk_at(chunk).ranks) round = rounds.size();
    if (round == rounds.size()) rounds.emplace_back();
    rounds[round].push_back(chunk);
  }
  for (const std::vector<int>& round : rounds) update_round(round, parameters[round.front()]);
}

void StateWriter::update_round(const std::vector<int>& chunks, const std::vector<size_t>& parameters) {
  const CompiledModel& model = context_.model;
  const Chunk& own = chunk_at(chunks.front());
  const int64_t shard_bytes = own.shard_elements() * size_of(own.compute), used = std::ssize(chunks) * shard_bytes;
  const auto staging = [&](int chunk) {
    return add_gradient(chunk, ".direction", shard_bytes, Holding::other, Pool::host);
  };
  Ref directions = unplaced.add_buffer("directions", own.ranks * shard_bytes, BufferUse::scratch);
  for (int64_t seat = 0; seat < std::ssize(chunks); ++seat) {
    const Ref place = directions.advanced(seat * shard_bytes);
    Update update = update_of(chunks[seat]);
    update.direction = on_host(chunks[seat]) ? staging(chunks[seat]) : place;
    launch(stream_of(chunks[seat]), context_.optimizer->matrix_rule(own.group)->direction(update));
    if (update.direction != place) copy(update.direction, place, shard_bytes);
  }
  if (std::ssize(chunks) < own.ranks)
    launch(compute_stream, kernels::Zero{.bytes = own.ranks * shard_bytes - used, .out = directions.advanced(used)});

  // Pipeline ranks that hold the same chunk must get the same bits, whichever algorithms their devices have chosen.
  const std::vector<int>& holders = model.chunk_pipeline_ranks[chunks.front()];
  if (pipeline_rank_ == holders.front()) {
    directions = exchange_directions(own, directions);
    for (const size_t index : parameters) {
      transform_parameter(model.graph.parameters[index],
                          directions.advanced(model.chunk_layout.places[index].first * size_of(own.compute)));
    }
    directions = exchange_directions(own, directions);
  } else {
    launch(compute_stream, kernels::Zero{.bytes = used, .out = directions});
  }
  if (holders.size() > 1) {
    communicate({CollectiveKind::all_reduce, context_.communicators.along(0, holders), own.compute,
                 used / size_of(own.compute), directions, directions});
  }

  for (int64_t seat = 0; seat < std::ssize(chunks); ++seat) {
    const Ref place = directions.advanced(seat * shard_bytes),
              direction = on_host(chunks[seat]) ? staging(chunks[seat]) : place;
    if (direction != place) copy(place, direction, shard_bytes);
    update(chunks[seat], direction);
  }
}

Ref StateWriter::exchange_directions(const Chunk& chunk, Ref directions) {
  if (chunk.ranks == 1) return directions;
  const Ref received = unplaced.add_buffer("directions", chunk.elements * size_of(chunk.compute), BufferUse::scratch);
  communicate({CollectiveKind::all_to_all, context_.communicators.along(chunk.replicas), chunk.compute,
               chunk.shard_elements(), directions, received});
  return received;
}

// The ranks that split a matrix each work on all of it, and keep their own parts.
void StateWriter::transform_parameter(const Parameter& parameter, Ref shard) {
  const Sharding& sharding = context_.sharded.shardings[parameter.tensor];
  const TensorType type = context_.model.graph.type(parameter.tensor);
  const Sharding wanted = with_whole_matrices(parameter, sharding);
  const Mesh& mesh = context_.sharded.plan.mesh;
  const Ref whole = convert(parameter.tensor, shard, sharding, wanted);
  Ref matrix = whole;
  for (const Shape& shape : matrices_in(parameter, wanted, mesh)) {
    transform_matrix(parameter.group, shape, type.dtype, matrix);
    matrix = matrix.advanced(element_count(shape) * size_of(type.dtype));
  }
  if (whole == shard) return;
  const Copy back{convert(parameter.tensor, whole, wanted, sharding), shard, shard_type(type, sharding, mesh).bytes()};
  unplaced.program.instructions.push_back({compute_stream, back});
}

void StateWriter::transform_matrix(ParameterGroup group, const Shape& shape, DType type, Ref matrix) {
  std::vector<Routine>& routines = unplaced.program.routines;
  const auto [known, is_new] = matrix_routines_.try_emplace(shape, routines.size());
  if (is_new)
    routines.push_back(context_.optimizer->matrix_rule(group)->transform(shape, type, context_.sharded.plan.target));
  const Ref scratch = unplaced.add_buffer("scratch", routines[known->second].slots[1].bytes, BufferUse::scratch);
  unplaced.program.instructions.push_back({compute_stream, Call{known->second, {matrix, scratch}}});
}

// As in a microbatch, but with buffers in place of its values.
Ref StateWriter::convert(TensorId tensor, Ref value, const Sharding& from, const Sharding& to) {
  if (from == to) return value;
  const TensorId coordinates = context_.model.graph.coordinates;
  ListWriter writer;
  writer.list.values.resize(coordinates + 1);
  const Ref start = writer.temporary("", 0);
  const Ref result = emit_conversion(writer, context_.sharded, tensor, start, from, to);
  std::map<int, Ref> buffers = {{coordinates, port_of(coordinates)}, {start.slot, value}};
  for (int slot = start.slot + 1; slot < std::ssize(writer.list.values); ++slot)
    buffers[slot] =
        unplaced.add_buffer(writer.list.values[slot].name, writer.list.values[slot].bytes, BufferUse::scratch);
  for (Item& item : writer.list.items) {
    rewrite_operands(item,
                     [&](const Operand& operand) { return buffers.at(operand.ref.slot).advanced(operand.ref.offset); });
    if (auto* both = std::get_if<Communication>(&item.operation)) {
      both->collective.communicator = context_.communicators.along(both->axes);
      communicate(both->collective);
    } else {
      launch(compute_stream, *item.kernel());
    }
  }
  return buffers.at(result.slot);
}

}  // namespace tessera::lowering
