#include "candidates.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "tessera/core/units.hpp"
#include "tessera/pipeline/stages.hpp"

namespace tessera::planner {
namespace {

constexpr int64_t largest_chunk = 64 * MiB;  // Links run at full speed well before this.
constexpr int64_t smallest_chunk = 16 * KiB;
constexpr int most_solved_meshes = 4, most_rebalanced = 16;

PlacementOptions preset(PlacementOptions options, double shard, double optimizer, double parameters) {
  options.policy = "static";
  options.shard_param_frac = shard;
  options.offload_optim_frac = optimizer;
  options.offload_param_frac = parameters;
  return options;
}

auto sizes_of(const Mesh& mesh) { return std::tuple(mesh.pipeline, mesh.data(), mesh.tensor()); }

std::shared_ptr<PricedModel> priced(GraphPrices& prices, std::vector<Strategy> strategies, int data) {
  PricedModel model{.sections = prices.sections(strategies)};
  model.strategies = std::move(strategies);
  for (const Feed& feed : prices.graph().feeds)
    model.feed_bytes += static_cast<double>(prices.graph().type(feed.tensor).bytes()) / data;
  return std::make_shared<PricedModel>(std::move(model));
}

// A network's sample counts as a token for each 256 of its input's elements.
int64_t tokens_of_sample(const PlanRequest& request) {
  if (request.architecture.family != Family::network) return request.settings.row_length();
  return ceil_divide(element_count(request.architecture.network.input_shape), 256);
}

}  // namespace

Candidates::Candidates(const PlanRequest& request, std::vector<Plan> configs, const Cluster& rates,
                       const Budget& budget)
    : request_(request),
      memory_(request.settings.memory),
      configs_(std::move(configs)),
      rates_(rates),
      budget_(budget),
      placement_{memory_.placement,
                 memory_.shard_param_frac,
                 memory_.offload_optim_frac,
                 memory_.offload_param_frac,
                 false,
                 memory_.reduce_gradients,
                 memory_.max_prefetch.value_or(INT32_MAX),
                 budget.device_bytes()} {}

// From the largest down. Microbatches are as equal as they can be, so that little is padding.
std::vector<int64_t> Candidates::microbatch_sizes(const Plan& config) const {
  const int64_t samples = ceil_divide(request_.settings.train.batch_size, config.mesh.data());
  const int64_t useful = device_defaults(config.target.kind).microbatch_tokens / tokens_of_sample(request_);
  const std::optional<int64_t>& pinned = request_.settings.parallel.microbatch_size;
  const int64_t most_microbatches = std::max<int64_t>(most_calls / request_.architecture.layers, 1);
  std::vector<int64_t> sizes;
  for (int64_t most = pinned.value_or(std::max(useful, ceil_divide(samples, most_microbatches))); most > 0;) {
    if (!sizes.empty() && ceil_divide(samples, most) > most_microbatches) break;
    sizes.push_back(ceil_divide(samples, with_microbatches(config, ceil_divide(samples, most)).microbatches));
    most = pinned ? 0 : sizes.back() * 3 / 4;
  }
  return sizes;
}

std::unique_ptr<GraphPrices> Candidates::prices_for(const Plan& config, int64_t microbatch_size) const {
  Plan sized = config;
  sized.microbatch_size = microbatch_size;
  return std::make_unique<GraphPrices>(graph_for(request_, sized), config.mesh, config.target, rates_,
                                       optimizer_of(request_).get());
}

const Candidates::Models& Candidates::regular_models(const Plan& config, int64_t microbatch_size) {
  const Mesh& mesh = config.mesh;
  Models& models = regular_[{mesh.data(), mesh.tensor(), microbatch_size}];
  if (!models.empty()) return models;
  const ParallelSettings& parallel = request_.settings.parallel;
  const auto prices = prices_for(config, microbatch_size);
  const Graph& graph = prices->graph();
  if (const auto& seed = parallel.random_strategies)
    return models = {priced(*prices, random_strategies(graph, mesh, *seed), mesh.data())};
  models = {priced(*prices, megatron_strategies(graph, mesh, parallel.sequence_parallel.value_or(true)), mesh.data())};
  if (parallel.sequence_parallel || mesh.tensor() == 1) return models;
  if (std::vector<Strategy> whole = megatron_strategies(graph, mesh, false); whole != models.front()->strategies) {
    const auto model = priced(*prices, std::move(whole), mesh.data());
    model->whole_sequence = true;
    models.push_back(model);
  }
  return models;
}

std::shared_ptr<const Cuts> Candidates::cuts_for(const Plan& config, const PricedModel& model) {
  std::shared_ptr<const Cuts>& known = cuts_[&config];
  if (known) return known;
  const Schedule schedule = make_schedule(with_microbatches(config, 1).schedule_request());
  std::vector<double> seconds;
  seconds.reserve(model.sections.size());
  for (const SectionPrice& section : model.sections)
    seconds.push_back(section.kernels.total() + section.conversions.total());
  const std::vector<int64_t>& layers = request_.settings.parallel.stage_layers;
  Cuts cuts{layers.empty() ? balanced_cuts(seconds, schedule)
                           : cuts_from_layers(std::ssize(seconds), layers, schedule.stages)};
  int places = 0;
  for (const std::vector<Action>& actions : schedule.actions) {
    std::vector<int>& stages = cuts.stages.emplace_back();
    for (const Action& action : actions) {
      if (action.pass == Pass::forward) stages.push_back(action.stage);
    }
    places += static_cast<int>(stages.size());
  }
  cuts.copies = places / schedule.stages;
  cuts.splits_backward = schedule.splits_backward();
  return known = std::make_shared<Cuts>(std::move(cuts));
}

Candidate Candidates::make(const Plan& config, int64_t microbatch_size, std::shared_ptr<const PricedModel> model) {
  const int64_t samples = ceil_divide(request_.settings.train.batch_size, config.mesh.data());
  std::shared_ptr<const Cuts> cuts = cuts_for(config, *model);
  return {.config = &config,
          .model = std::move(model),
          .cuts = std::move(cuts),
          .microbatches = with_microbatches(config, ceil_divide(samples, microbatch_size)).microbatches,
          .microbatch_size = microbatch_size,
          .placement = placement_,
          .recompute = memory_.recompute};
}

void Candidates::add_placements(Candidate candidate, std::vector<Candidate>& list) const {
  const auto add = [&](const PlacementOptions& placement) {
    candidate.placement = placement;
    candidate.estimate = estimate_step(candidate, rates_, request_.training).estimate;
    list.push_back(candidate);
    ++candidate.placement_index;
  };
  if (placement_.policy == "static") return add(placement_);
  PlacementOptions in_place = preset(placement_, 0, 0, 0), whole_copies = placement_, no_prefetch = placement_;
  if (in_place.reduce_gradients == ReduceGradients::automatic) in_place.reduce_gradients = ReduceGradients::step;
  add(in_place);
  // With this much room, sharding and offload have nothing to gain.
  if (budget_.fullness(candidate.estimate.device_bytes, candidate.estimate.host_bytes) < 0.6) return;
  whole_copies.prefer_whole_copies = true;
  no_prefetch.max_prefetch = 0;
  for (const PlacementOptions& placement : {placement_, whole_copies, no_prefetch, preset(placement_, 0, 0, 0),
                                            preset(placement_, 1, 1, 0), preset(placement_, 1, 1, 1)})
    add(placement);
  if (candidate.config->mesh.size(all_axes) > 1) add(preset(placement_, 1, 0, 0));
  if (candidate.recompute != Recompute::automatic || !request_.training) return;
  // The automatic policy fits almost anything by offloading, so it never needs recomputation, which may be faster.
  candidate.recompute = Recompute::full;
  for (const PlacementOptions& placement : {placement_, whole_copies}) add(placement);
}

bool Candidates::may_cut(const Candidate& candidate) const {
  return candidate.config->mesh.pipeline > 1 && request_.settings.parallel.stage_layers.empty();
}

void Candidates::rebalance(Candidate& candidate, double goal) const {
  candidate.cuts = rebalance_cuts(candidate, rates_, request_.training, goal);
  candidate.estimate = estimate_step(candidate, rates_, request_.training).estimate;
}

// Cuts that balance time leave the first stages fullest. Candidates that would win if they fitted are cut again,
// to balance memory.
void Candidates::add_rebalanced(std::vector<Candidate>& list) const {
  const auto limit = static_cast<double>(budget_.device_bytes());
  double to_beat = INFINITY;
  std::vector<Candidate> near_misses;
  for (const Candidate& candidate : list) {
    const Estimate& estimate = candidate.estimate;
    if (budget_.fullness(estimate.device_bytes, estimate.host_bytes) <= 1.001)
      to_beat = std::min(to_beat, estimate.seconds());
  }
  std::ranges::copy_if(list, std::back_inserter(near_misses), [&](const Candidate& candidate) {
    const Estimate& estimate = candidate.estimate;
    return may_cut(candidate) && estimate.device_bytes > 1.001 * limit && estimate.device_bytes < 2 * limit &&
           estimate.seconds() < to_beat;
  });
  std::ranges::stable_sort(near_misses, {}, [](const Candidate& candidate) { return candidate.estimate.device_bytes; });
  for (Candidate& candidate : near_misses | std::views::take(most_rebalanced)) {
    rebalance(candidate, 0.97 * limit);
    if (candidate.estimate.device_bytes <= 1.001 * limit) list.push_back(candidate);
  }
}

std::vector<Candidate> Candidates::regular() {
  std::vector<Candidate> list;
  for (const Plan& config : configs_) {
    for (const int64_t size : microbatch_sizes(config)) {
      for (const auto& model : regular_models(config, size)) add_placements(make(config, size, model), list);
    }
  }
  add_rebalanced(list);
  return list;
}

void Candidates::add_solutions(const Candidate& best, std::vector<Candidate>& list) {
  const Mesh& mesh = best.config->mesh;
  const auto prices = prices_for(*best.config, best.microbatch_size);
  const std::vector<int> held = estimate_schedule(best.schedule_request()).held;
  const double stages = static_cast<double>(best.cuts->starts.size()) * best.cuts->copies;
  const CostGraph costs = prices->cost_graph(best.microbatches, std::reduce(held.begin(), held.end()) / stages);
  const double transient = std::ranges::max(best.model->sections, {}, &SectionPrice::transient).transient;
  const double room = (static_cast<double>(budget_.device_bytes()) - transient) * mesh.pipeline / best.cuts->copies;
  // Solves without the budget too, since offload and recomputation may make room for the fastest strategies.
  std::vector<std::vector<Strategy>> known;
  for (const auto& model : regular_models(*best.config, best.microbatch_size)) known.push_back(model->strategies);
  for (const std::optional<double> budget : {std::optional<double>(), std::optional(room)}) {
    const std::optional<CostGraph::Choice> choice = fastest_choice(costs, budget);
    if (!choice) continue;
    std::vector<Strategy> strategies = prices->strategies_for(*choice);
    if (std::ranges::count(known, strategies) > 0) continue;
    const auto model = priced(*prices, known.emplace_back(std::move(strategies)), mesh.data());
    model->solved = true;
    for (const Plan& config : configs_) {
      if (sizes_of(config.mesh) == sizes_of(mesh) &&
          std::ranges::count(microbatch_sizes(config), best.microbatch_size) > 0)
        add_placements(make(config, best.microbatch_size, model), list);
    }
  }
}

std::vector<Candidate> Candidates::solved(const std::vector<Candidate>& regular) {
  std::vector<const Candidate*> ranked;
  for (const Candidate& candidate : regular) {
    if (candidate.config->mesh.wide_axes() != 0) ranked.push_back(&candidate);
  }
  std::ranges::stable_sort(ranked, {}, [&](const Candidate* candidate) {
    const Estimate& estimate = candidate->estimate;
    return std::pair(std::max(budget_.fullness(estimate.device_bytes, estimate.host_bytes), 1.001), estimate.seconds());
  });
  std::vector<Candidate> list;
  std::set<std::tuple<int, int, int>> meshes;
  for (const Candidate* best : ranked) {
    if (std::ssize(meshes) < most_solved_meshes && meshes.insert(sizes_of(best->config->mesh)).second)
      add_solutions(*best, list);
  }
  return list;
}

Candidate Candidates::least_memory() {
  std::vector<Candidate> list;
  for (const Plan& config : configs_) {
    const int64_t size = microbatch_sizes(config).back();
    Candidate& candidate = list.emplace_back(make(config, size, regular_models(config, size).front()));
    candidate.placement.max_prefetch = 0;
    candidate.small_chunks = true;
    if (candidate.recompute == Recompute::automatic) candidate.recompute = Recompute::full;
    candidate.estimate = estimate_step(candidate, rates_, request_.training).estimate;
  }
  const auto fullness = [&](const Candidate& candidate) {
    const Estimate& estimate = candidate.estimate;
    return std::tuple(std::max(budget_.fullness(estimate.device_bytes, estimate.host_bytes), 1.001),
                      estimate.host_bytes, estimate.device_bytes);
  };
  std::ranges::stable_sort(list, {}, fullness);
  for (Candidate& candidate : list | std::views::take(most_rebalanced / 4)) {
    if (may_cut(candidate)) rebalance(candidate, 0);
  }
  return std::ranges::min(list, {}, fullness);
}

Plan Candidates::plan_of(const Candidate& candidate, const std::set<int>& recomputed) const {
  Plan plan = *candidate.config;
  plan.microbatch_size = candidate.microbatch_size;
  plan.microbatches = candidate.microbatches;
  plan.strategies = candidate.model->strategies;
  plan.stage_starts = candidate.cuts->starts;
  plan.placement = candidate.placement;
  plan.recomputed = recomputed;
  const std::vector<SectionPrice>& sections = candidate.model->sections;
  double weights = 0;
  for (int section = 0; section < std::ssize(sections); ++section) {
    if (candidate.recompute == Recompute::full && request_.training) plan.recomputed.insert(section);
    const StatePrice& state = sections[section].state;
    if (section > 0 && section + 1 < std::ssize(sections))
      weights += std::max(state.weight_copies, state.weight_shards);
  }
  // Enough chunks for fractions and overlap to mean something, and small enough to pass through the budget.
  const double wanted =
      std::min(weights / plan.mesh.pipeline / 12, static_cast<double>(memory_.device_budget.value_or(INT64_MAX)) / 32);
  plan.search_chunk_bytes = !memory_.chunk_size;
  plan.chunk_bytes = memory_.chunk_size.value_or(
      candidate.small_chunks ? smallest_chunk
                             : static_cast<int64_t>(std::clamp<double>(wanted, smallest_chunk, largest_chunk)));
  return plan;
}

}  // namespace tessera::planner
