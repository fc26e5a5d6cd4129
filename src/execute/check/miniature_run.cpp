#include "miniature_run.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "tessera/core/progress.hpp"
#include "tessera/core/random.hpp"
#include "tessera/execute/tensor_scales.hpp"
#include "tessera/optim/learning_rate.hpp"

namespace tessera::checking {
namespace {

// A pair of replies needs a document to start in the middle.
void fill_positions(uint64_t key, std::span<int32_t> row) {
  const size_t other_start = random_words(key, 0, 0).word[0] % row.size();
  for (size_t token = 0; token < row.size(); ++token)
    row[token] = token == 0 || token == row.size() / 2 || token == other_start ? 0 : row[token - 1] + 1;
}

void fill_row(const Feed& feed, uint64_t key, std::span<int32_t> row) {
  if (feed.holds_positions) return fill_positions(key, row);
  for (int64_t index = 0; index < std::ssize(row); ++index)
    row[index] = static_cast<int32_t>(random_words(key, index, 0).word[0] % feed.classes);
}

void fill_row(const Feed& /*feed*/, uint64_t key, std::span<float> row) { fill_normal(key, 1, 0, row); }

}  // namespace

MiniatureRun::MiniatureRun(const Miniature& miniature, bool is_reference, Device& device, Executor& executor,
                           const Job& job)
    : miniature_(miniature),
      plan_(is_reference ? miniature.reference_plan : miniature.plan),
      model_(is_reference ? miniature.reference : miniature.compiled),
      executor_(executor),
      job_(job),
      rank_(job.rank()),
      state_(model_, plan_.mesh, rank_, device, executor),
      ports_(model_, plan_.mesh, rank_, executor) {
  executor.resize(state_.layout().device_bytes, state_.layout().host_bytes);
  executor.connect(model_.step().communicators);
  for (const auto& [name, programs] : model_.entry_points) executor.prepare(own(name.c_str()));
}

const Program& MiniatureRun::own(const char* entry_point) const {
  return model_.entry_points.at(entry_point).programs[plan_.mesh.pipeline_rank_of(rank_)];
}

Range MiniatureRun::whole(size_t tensor) const { return {0, element_count(state_.tensors()[tensor].shape)}; }

std::vector<float> MiniatureRun::read(size_t tensor, const std::string& slot) const {
  if (!state_.has(tensor, slot)) return {};
  std::vector<float> values(total_size(state_.held(tensor, whole(tensor), rank_)));
  state_.read(tensor, slot, whole(tensor), values);
  return values;
}

void MiniatureRun::disturb(uint64_t seed, double noise) {
  for (size_t tensor = 0; tensor < state_.tensors().size(); ++tensor) {
    std::vector<float> values = read(tensor, weights_slot), shares(values.size());
    fill_normal(random_key(seed, "noise " + state_.tensors()[tensor].name), noise, 0, shares);
    for (size_t index = 0; index < values.size(); ++index) values[index] *= 1 + shares[index];
    state_.write(tensor, weights_slot, whole(tensor), values);
  }
}

// Each of the reference's samples comes equally often, in a shuffled order, so that ranks and microbatches differ.
// Where the model couples samples, that holds within each microbatch.
Batch MiniatureRun::batch_of(uint64_t seed) const {
  const int64_t rows = plan_.microbatch_size * plan_.microbatches;
  std::vector<int32_t> samples(rows * plan_.mesh.data());
  for (int64_t row = 0; row < std::ssize(samples); ++row)
    samples[row] = static_cast<int32_t>(row % miniature_.reference_plan.microbatch_size);
  std::mt19937_64 random(seed);
  const int64_t runs = plan_.sample_group > 0 ? plan_.microbatches : 1, run = std::ssize(samples) / runs;
  std::vector<int32_t> own;
  for (int64_t start = 0; start < std::ssize(samples); start += run) {
    std::shuffle(samples.begin() + start, samples.begin() + start + run, random);
    const auto first = samples.begin() + start + plan_.mesh.position(plan_.mesh.batch_axes(), rank_) * (rows / runs);
    own.insert(own.end(), first, first + rows / runs);
  }
  samples = std::move(own);
  Batch batch;
  const Graph& graph = model_.graph;
  for (const Feed& feed : graph.feeds) {
    const std::string& name = graph.tensors[feed.tensor].name;
    const int64_t length = graph.row_type(feed.tensor).elements();
    const auto fill = [&]<class Element>(std::vector<Element> values) {
      for (int64_t row = 0; row < rows; ++row)
        fill_row(feed, random_key(seed, fmt::format("{} {}", name, samples[row])),
                 std::span(values).subspan(row * length, length));
      batch.feeds[name] = std::move(values);
    };
    if (graph.type(feed.tensor).dtype == DType::i32) {
      fill(std::vector<int32_t>(rows * length));
    } else {
      fill(std::vector<float>(rows * length));
    }
  }
  batch.feeds[sample_index_feed] = std::move(samples);
  ports_.derivation()(batch);
  return batch;
}

Trial MiniatureRun::train(uint64_t seed, double noise) {
  state_.reset();
  state_.initialise(seed);
  heartbeat("training the check's miniature");
  if (noise > 0) disturb(seed, noise);
  executor_.run(own(entry::sync_weights));
  const Batch batch = batch_of(seed);
  const int64_t samples = plan_.microbatch_size * plan_.microbatches * plan_.mesh.data();
  const OptimizerSettings& optimizer = miniature_.optimizer;
  Trial trial;
  TensorScales scales(model_.graph, ports_, job_);
  const auto run = [&](const char* entry_point, const StepValues& values) {
    ports_.stage(batch, values);
    const auto program = [&] { executor_.run(own(entry_point)); };
    entry_point == std::string_view(entry::train) ? scales.run(program) : program();
    trial.losses.push_back(ports_.sums().at(loss_result) / static_cast<double>(samples));
  };
  run(entry::train, step_values(optimizer, 1, 0, optimizer.learning_rate, static_cast<double>(samples), samples));
  trial.gradient_norm = std::sqrt(ports_.gradient_squares());
  const auto unclipped = static_cast<float>(std::max(trial.gradient_norm / optimizer.clip_norm, 1.0));
  for (size_t tensor = 0; tensor < state_.tensors().size(); ++tensor) {
    // Each optimizer's first slot is now a multiple of the gradient.
    const std::vector<std::string> slots = state_.slots();
    const auto first =
        std::find_if(slots.begin() + 1, slots.end() - 1, [&](const auto& slot) { return state_.has(tensor, slot); });
    for (float& value : trial.gradients.emplace_back(read(tensor, *first))) value *= unclipped;
  }
  // These show that the update has reached the weights that kernels read.
  run(entry::train, step_values(optimizer, 2, 0, optimizer.learning_rate, static_cast<double>(samples), samples));
  executor_.run(own(entry::sync_weights));
  run(entry::evaluate, {});
  return trial;
}

}  // namespace tessera::checking
