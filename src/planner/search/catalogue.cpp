#include "catalogue.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "../tuning.hpp"
#include "tessera/pipeline/stages.hpp"

namespace tessera::planner {
namespace {

// Each input beyond the usual few, such as an adapter, takes about as many kernels as two plain ops.
int64_t lowered_size(const Graph& graph) {
  int64_t size = 0;
  for (const Node& node : graph.nodes) size += std::max<int64_t>(2 * std::ssize(node.inputs) - 7, 1);
  return size;
}

int64_t effort_limit(const GraphOutline& outline, const Resources& resources) {
  const int ranks = resources.ranks();
  const int64_t each =
      tuning::effort_for_doubling * (resources.target.kind == DeviceKind::cuda ? tuning::worth_of_gpus : 1);
  const auto doublings = static_cast<int64_t>(std::bit_width(static_cast<unsigned>(ranks)));
  const int64_t wanted = std::max(each * std::max<int64_t>(doublings - 1, 1),
                                  tuning::effort_for_node_and_doubling * outline.nodes * doublings);
  return std::min(wanted, tuning::most_effort * std::max(outline.nodes, tuning::nodes_of_large_graph) /
                              tuning::nodes_of_large_graph);
}

}  // namespace

Catalogue::Catalogue(const PlanRequest& its_request, const Cluster& its_rates, std::optional<int64_t> library_bytes)
    : request(its_request),
      rates(its_rates),
      outline(request),
      most_effort(effort_limit(outline, request.resources)),
      library_bytes_(library_bytes),
      optimizer_(optimizer_of(request)) {
  const std::vector<int>& nodes = request.resources.nodes;
  const std::vector<int> places = order_by_node(nodes);
  std::vector<int>& ordered = nodes_[request.resources.ranks()] = nodes;
  for (size_t rank = 0; rank < places.size(); ++rank) ordered[places[rank]] = nodes[rank];
}

int Catalogue::node_ranks() const {
  const int on_first_node = base_plan(request).cluster.node_devices;
  const Cluster full = request.resources.cluster.value_or(typical_cluster(request.resources.target.kind));
  return on_first_node < request.resources.ranks() ? on_first_node : std::max(on_first_node, full.node_devices);
}

const MeshLinks& Catalogue::links(const Mesh& mesh) {
  std::vector<int>& nodes = nodes_[mesh.ranks()];
  for (const int each = nodes.empty() ? node_ranks() : 1; std::ssize(nodes) < mesh.ranks();)
    nodes.push_back(static_cast<int>(nodes.size()) / each);
  return links_.try_emplace({mesh.pipeline, mesh.sizes()}, mesh, nodes, rates).first->second;
}

Budget Catalogue::budget(const Plan& config, Sharder sharder, Fill fill) const {
  const int64_t library = library_bytes_.value_or(library_allowance(request, config, sharder >= Sharder::solver));
  return budgets_.try_emplace({library, fill}, request, library, fill).first->second;
}

std::vector<PlacementOptions> Catalogue::placements(const Budget& budget) const {
  const MemorySettings& memory = request.settings.memory;
  return placement_candidates({memory.placement, memory.shard_param_frac, memory.offload_optim_frac,
                               memory.offload_param_frac, false, memory.reduce_gradients,
                               memory.max_prefetch.value_or(INT32_MAX), budget.device_bytes()});
}

std::vector<int64_t> Catalogue::microbatch_sizes(const Plan& config) const {
  const int64_t group = std::max<int64_t>(config.sample_group, 1), ranks = config.mesh.data();
  const int64_t groups = ceil_divide(request.settings.train.batch_size, group);
  const int64_t samples = ceil_divide(groups * group, ranks);
  const auto microbatches = [&](int64_t size) { return ceil_divide(groups, size * ranks / group); };
  const auto equalised = [&](int64_t most) {
    return ceil_divide(ceil_divide(groups, std::max<int64_t>(microbatches(most), config.microbatches)) * group, ranks);
  };
  if (const auto& pinned = request.settings.parallel.microbatch_size) return {equalised(*pinned)};
  const auto padded = [&](int64_t size) { return microbatches(size) * size; };
  const auto bucket = [](int64_t size) { return std::floor(std::log(size) / std::log(tuning::like_microbatch_sizes)); };
  std::vector<int64_t> sizes = {equalised(samples)};
  for (int64_t size = sizes.back(); size > least_microbatch_size(config);) {
    size = equalised(size - 1);
    if (bucket(size) != bucket(sizes.back())) sizes.push_back(size);
    if (padded(size) < padded(sizes.back())) sizes.back() = size;
  }
  return sizes;
}

Plan Catalogue::sized(const Plan& config, int64_t microbatch_size) const {
  Plan plan = config;
  plan.microbatch_size = microbatch_size;
  return covering_batch(plan, request.settings.train.batch_size);
}

PricedModel* Catalogue::add_model(const Graph& graph, Plan plan, std::vector<Strategy> strategies, Sharder sharder) {
  plan.strategies = std::move(strategies);
  return &models_.emplace_back(graph, plan, sharder, links(plan.mesh), effort);
}

std::vector<PricedModel*> Catalogue::regular(const Plan& config, int64_t microbatch_size) {
  const Mesh& mesh = config.mesh;
  std::vector<PricedModel*>& models = regular_[{mesh.sizes(), microbatch_size}];
  if (!models.empty()) return models;
  std::vector<PricedModel*>& shared = regular_[{{0, mesh.tensor(), 1, mesh.context()}, microbatch_size}];
  const bool shares = mesh.data() > 1 && mesh.expert() == 1;
  if (shares && !shared.empty() && std::ranges::all_of(shared, &PricedModel::suits_any_data_axis))
    return models = shared;

  const ParallelSettings& parallel = request.settings.parallel;
  const Plan plan = sized(config, microbatch_size);
  const Graph graph = graph_for(request, plan);
  if (const auto& seed = parallel.random_strategies)
    return models = {add_model(graph, plan, random_strategies(graph, mesh, *seed), Sharder::random)};
  models = {add_model(graph, plan, megatron_strategies(graph, mesh, parallel.sequence_parallel.value_or(true)),
                      Sharder::megatron)};
  if (!parallel.sequence_parallel && mesh.tensor() > 1) {
    if (std::vector<Strategy> whole = megatron_strategies(graph, mesh, false); whole != models.front()->strategies)
      models.push_back(add_model(graph, plan, std::move(whole), Sharder::whole_sequence));
  }
  if (shares) shared = models;
  return models;
}

CostGraph Catalogue::cost_graph(GraphPrices& prices, const Plan& plan) {
  CostGraph costs =
      prices.cost_graph(plan.microbatches, std::min<double>(plan.microbatches, (plan.mesh.pipeline + 1) / 2.0));
  effort += 2 * tuning::effort_of_node * std::ssize(prices.graph().nodes) +
            tuning::effort_of_strategy_pair * costs.option_pairs();
  return costs;
}

std::vector<PricedModel*> Catalogue::solved_for_memory(const Plan& config, int64_t microbatch_size) {
  const Plan plan = sized(config, microbatch_size);
  GraphPrices prices(graph_for(request, plan), plan.mesh, plan.target, rates, optimizer_.get());
  CostGraph costs = cost_graph(prices, plan);
  std::vector<PricedModel*> known = regular(config, microbatch_size), found;
  // The solver sees what is kept, but not what a collective gathers for a moment. The fastest strategies gather least.
  for (const bool lean : {false, true}) {
    for (std::vector<CostGraph::Option>& options : costs.vertices) {
      for (CostGraph::Option& option : options) option.seconds += lean ? option.bytes * tuning::seconds_of_byte : 0;
    }
    std::vector<Strategy> strategies = prices.strategies_for(fastest_choice(costs, std::nullopt).value());
    if (std::ranges::count(known, strategies, &PricedModel::strategies) == 0)
      found.push_back(known.emplace_back(add_model(prices.graph(), plan, std::move(strategies), Sharder::solver)));
  }
  return found;
}

std::vector<PricedModel*> Catalogue::solved(const Plan& config, int64_t microbatch_size) {
  const Plan plan = sized(config, microbatch_size);
  GraphPrices prices(graph_for(request, plan), plan.mesh, plan.target, rates, optimizer_.get());
  const CostGraph costs = cost_graph(prices, plan);
  std::vector<PricedModel*> known = regular(config, microbatch_size), found;
  const double room =
      static_cast<double>(budget(config, Sharder::solver, Fill::usual).device_bytes()) * plan.mesh.pipeline;
  // Solves without the budget first, since offload and recomputation may make room for the fastest strategies.
  for (const std::optional<double> limit : {std::optional<double>(), std::optional(room)}) {
    const std::optional<CostGraph::Choice> choice = fastest_choice(costs, limit);
    if (!choice) break;
    if (limit) effort += tuning::effort_of_budgeted_pair * costs.option_pairs();
    std::vector<Strategy> strategies = prices.strategies_for(*choice);
    // A tensor axis that only splits samples is a data axis, which another mesh has unless the deck rules that out.
    const ParallelSettings& pins = request.settings.parallel;
    const auto splits_samples = [&](const Strategy& own) {
      return own.factors[plan.mesh.tensor_axis()] == FactorRule::sample;
    };
    const bool redundant =
        !pins.data && !pins.tensor && !pins.microbatch_size && std::ranges::all_of(strategies, splits_samples);
    if (!redundant && std::ranges::count(known, strategies, &PricedModel::strategies) == 0)
      found.push_back(known.emplace_back(add_model(prices.graph(), plan, std::move(strategies), Sharder::solver)));
    if (costs.total(*choice).bytes <= room) break;
  }
  return found;
}

PricedModel* Catalogue::ported(const PricedModel& solution, const Plan& config, int64_t microbatch_size) {
  const Mesh& mesh = config.mesh;
  if (mesh.expert() > 1) return nullptr;
  const auto [known, is_new] = ported_.try_emplace({&solution, mesh.data() > 1, microbatch_size});
  if (!is_new)
    return known->second != nullptr && (mesh.data() == 1 || known->second->suits_any_data_axis()) ? known->second
                                                                                                  : nullptr;
  std::vector<Strategy> strategies = solution.strategies;
  for (Strategy& strategy : strategies) {
    if (strategy.factors[mesh.tensor_axis()] == FactorRule::sample && microbatch_size % mesh.tensor() != 0)
      return nullptr;
    strategy.factors[data_axis] = mesh.data() > 1 ? FactorRule::sample : FactorRule::whole;
  }
  const Plan plan = sized(config, microbatch_size);
  return known->second = add_model(graph_for(request, plan), plan, std::move(strategies), Sharder::solver);
}

double Catalogue::least_sample_seconds() {
  const int64_t samples =
      std::min(request.settings.train.batch_size, tuning::ample_microbatches * outline.useful_samples);
  PricedModel& model = *regular(base_plan(request), samples).front();
  double seconds = 0;
  for (int section = 0; section < model.sections(); ++section)
    seconds += model.price(section, {}, request.training ? lowering::Backward::whole : lowering::Backward::none, false)
                   .seconds();
  return seconds / static_cast<double>(samples);
}

const std::vector<int>& Catalogue::cuts(const Plan& plan, PricedModel& model, const StageRanks& holders) {
  const Recompute choice = request.training ? request.settings.memory.recompute : Recompute::none;
  const auto kind =
      choice == Recompute::full && !model.is_layered() ? std::optional(Recomputation::whole) : std::nullopt;
  std::vector<double> costs(holders.shortest.stages > 1 ? model.sections() : 1, 1);
  for (int section = 0; costs.size() > 1 && section < model.sections(); ++section)
    costs[section] = model.price(section, kind, holders.backward, plan.mesh.pipeline > 1).seconds();
  // Coarse, so that most microbatch sizes share their cuts.
  const double largest = std::ranges::max(costs);
  for (double& cost : costs)
    cost =
        std::exp2(std::round(tuning::cost_steps_an_octave * std::log2(cost / largest)) / tuning::cost_steps_an_octave);
  const auto [known, is_new] = cuts_.try_emplace({&holders, costs});
  if (!is_new) return known->second;
  const std::vector<int64_t>& layers = request.settings.parallel.stage_layers;
  const int stages = holders.shortest.stages;
  effort += int64_t{stages} * (stages > plan.mesh.pipeline ? stages : 1) + model.sections();
  return known->second = layers.empty() ? balanced_cuts(costs, holders.shortest)
                                        : cuts_from_layers(model.sections(), layers, stages);
}

int64_t Catalogue::chunk_bytes(const Plan& plan, const PricedModel& model) {
  const MemorySettings& memory = request.settings.memory;
  int64_t weights = 0;
  for (int section = 1; section + 1 < model.sections(); ++section) {
    for (const int parameter : model.parameters_read[model.short_section(section)])
      weights += model.parameters[parameter].elements * size_of(model.parameters[parameter].kind.compute);
  }
  weights /= plan.mesh.pipeline;
  // Each chunk pays the latency, and the first and last overlap nothing. The two balance at the geometric mean.
  const auto gather = [&](int64_t bytes) {
    return links(plan.mesh).along(plan.mesh.batch_axes(), CollectiveKind::all_gather, bytes).seconds;
  };
  const double latency_bytes = plan.mesh.data() > 1 ? gather(0) * GiB / (gather(GiB) - gather(0)) : 0;
  const int64_t balanced = std::llround(std::sqrt(latency_bytes * static_cast<double>(weights)));
  const int64_t wanted = std::max(std::min(weights / tuning::chunks_a_rank, tuning::usual_chunk),
                                  std::min({balanced, weights / tuning::fewest_chunks_a_rank, tuning::largest_chunk}));
  const int64_t most = memory.device_budget.value_or(request.resources.device_bytes) / tuning::chunks_a_budget;
  return memory.chunk_size.value_or(std::max(std::min(wanted, most), tuning::smallest_chunk));
}

ParallelLayout Catalogue::layout(const Plan& config, PricedModel& model, bool for_memory) {
  Plan plan = sized(config, model.microbatch_size);
  ScheduleRequest schedule = plan.schedule_request();
  if (for_memory && period_of(schedule) == 1)
    schedule.microbatches = std::min(schedule.microbatches, 2 * schedule.ranks + 1);
  const int stages = stage_count(schedule);
  const StageRanks& holders =
      holders_.try_emplace({schedule.name, schedule.ranks, stages, 0}, schedule, request.training).first->second;
  plan.stage_starts = cuts(plan, model, holders);
  plan.chunk_bytes = chunk_bytes(plan, model);
  plan.search_chunk_bytes = !request.settings.memory.chunk_size;
  const Mesh& mesh = plan.mesh;
  const StatePrices& state = states_
                                 .try_emplace({&model, {mesh.pipeline, mesh.sizes()}}, model, mesh, links(mesh),
                                              optimizer_.get(), plan.chunk_bytes)
                                 .first->second;
  const auto facts = [this, schedule, stages]() -> const ScheduleFacts& {
    const auto [known, is_new] =
        facts_.try_emplace({schedule.name, schedule.ranks, stages, schedule.microbatches}, schedule, request.training);
    effort += is_new ? known->second.size() : 0;
    return known->second;
  };
  effort += 8;
  return {plan, {model, state, links(mesh), holders, effort}, request.settings.memory.recompute, facts};
}

PlannedModel Catalogue::lower(const Plan& plan, Sharder sharder, Entries entries) {
  PlanRequest own = request;
  if (plan.mesh.ranks() != request.resources.ranks()) own.resources.nodes = nodes_.at(plan.mesh.ranks());
  PlannedModel model = compile(own, plan, graph_for(request, plan), entries);
  model.sharding = sharder == Sharder::random ? "random" : sharder == Sharder::solver ? "solver" : "megatron";
  model.library_bytes = budget(plan, sharder, Fill::usual).library_bytes();
  effort += (tuning::effort_of_node + tuning::effort_of_lowered_node) * lowered_size(model.compiled.graph) +
            plan.mesh.ranks() + tuning::effort_of_trial;
  effort += tuning::effort_of_placing * model.compiled.placed_instructions;
  for (const Program& program : model.step().programs)
    effort += tuning::effort_of_instruction * std::ssize(program.instructions);
  return model;
}

double fullness(const Budget& budget, const Estimate& estimate) {
  double most = 0;
  for (const Estimate::Rank& rank : estimate.ranks)
    most = std::max(most, budget.fullness(rank.device_bytes, rank.host_bytes));
  return most;
}

}  // namespace tessera::planner
