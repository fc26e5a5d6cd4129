// What fits at all, whatever its speed.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "../tuning.hpp"
#include "candidate.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"

namespace tessera::planner {
namespace {

constexpr int64_t most_ranks = 4096;

class LeanSearch {
 public:
  LeanSearch(Catalogue& catalogue, Fill fill) : catalogue_(catalogue), fill_(fill) {}

  std::optional<PlannedModel> run(const std::vector<Plan>& configs, bool always) {
    std::vector<Lean> list;
    for (const Plan& config : configs) {
      for (PricedModel* model : catalogue_.regular(config, catalogue_.microbatch_sizes(config).back()))
        list.push_back(leanest(catalogue_.layout(config, *model, true)));
    }
    std::ranges::stable_sort(list, {}, &Lean::fullness);
    for (size_t index = 0, regular = list.size(); index < regular; ++index) {
      const ParallelLayout& layout = *list[index].candidate.layout;
      if (layout.model().sharder != Sharder::megatron) continue;
      if (!always && list[index].fullness > tuning::reach_of_solver) break;
      for (PricedModel* model : solutions(layout.plan()))
        list.push_back(leanest(catalogue_.layout(layout.plan(), *model, true)));
    }
    std::ranges::stable_sort(list, {}, &Lean::fullness);
    for (int index = 0; index < std::min<int>(tuning::most_last_resorts, std::ssize(list)); ++index) {
      if (always || list[index].mean <= 1) balance(list[index]);
    }
    std::ranges::stable_sort(list, {}, &Lean::fullness);
    std::optional<std::pair<double, PlannedModel>> least;
    for (int index = 0; index < std::min<int>(tuning::most_last_resorts, std::ssize(list)); ++index) {
      Candidate& candidate = list[index].candidate;
      if (list[index].fullness > 1 && (!always || index > 0)) break;
      const Budget budget = budget_of(*candidate.layout);
      for (const bool small_chunks : {true, false}) {
        candidate.small_chunks = small_chunks && !catalogue_.request.settings.memory.chunk_size;
        const int64_t before = catalogue_.effort;
        PlannedModel model = catalogue_.lower(candidate.plan(), candidate.layout->model().sharder, Entries::all);
        lowered_ += catalogue_.effort - before;
        if (budget.allows(model.compiled)) return model;
        const auto real = [](int64_t bytes) { return static_cast<double>(bytes); };
        const double full = budget.fullness(real(model.compiled.device_bytes), real(model.compiled.host_bytes));
        if (small_chunks) gaps_[kind_of(*candidate.layout)] = full - fullness(budget, candidate.estimate);
        if (always && (!least || full < least->first)) least.emplace(full, std::move(model));
        if (!candidate.small_chunks || full > tuning::near_miss) break;
      }
    }
    return least ? std::optional(std::move(least->second)) : std::nullopt;
  }

 private:
  struct Lean {
    Candidate candidate;
    double fullness = 0, mean = 0;
  };

  // Activations are split by the tensor and context axes alone, so one solution serves every mesh with those.
  std::vector<PricedModel*> solutions(const Plan& plan) {
    const int tensor = plan.mesh.tensor();
    if (tensor == 1 || plan.mesh.expert() > 1 || !uses_solver(catalogue_.request.settings.parallel)) return {};
    const std::pair axes(tensor, plan.mesh.context());
    if (!solutions_.contains(axes)) solutions_[axes] = catalogue_.solved_for_memory(plan, plan.microbatch_size);
    std::vector<PricedModel*> models;
    for (const PricedModel* solution : solutions_[axes]) {
      if (PricedModel* model = catalogue_.ported(*solution, plan, plan.microbatch_size)) models.push_back(model);
    }
    return models;
  }

  Budget budget_of(const ParallelLayout& layout) const {
    return catalogue_.budget(layout.plan(), layout.model().sharder, fill_);
  }
  static std::tuple<int, int, int, int, Sharder> kind_of(const ParallelLayout& layout) {
    return {layout.plan().mesh.pipeline, layout.plan().mesh.tensor(), layout.plan().mesh.expert(),
            layout.plan().mesh.context(), layout.model().sharder};
  }

  // Once lowering has used up its effort, other layouts are taken to miss their estimates as the known ones did.
  double usual_gap() const {
    if (lowered_ < tuning::effort_of_last_resorts || gaps_.empty()) return 0;
    double sum = 0;
    for (const auto& [kind, gap] : gaps_) sum += gap;
    return sum / static_cast<double>(gaps_.size());
  }

  Lean leanest(ParallelLayout layout) {
    Lean lean{{std::make_shared<ParallelLayout>(std::move(layout))}};
    Candidate& own = lean.candidate;
    const Budget budget = budget_of(*own.layout);
    own.recipe = {catalogue_.placements(budget).back(), Recipe::leanest};
    own.amounts = own.layout->leanest_amounts();
    own.estimate = own.layout->estimate_memory(own.recipe.placement, own.amounts);
    // A policy fills the device if that spares the host, so what counts there is the least that it can do with.
    PlacementOptions squeezed = own.recipe.placement;
    squeezed.device_bytes = 0;
    const Estimate least = own.layout->estimate_memory(squeezed, own.amounts);
    for (size_t rank = 0; rank < least.ranks.size(); ++rank) {
      Estimate::Rank& bytes = own.estimate.ranks[rank];
      bytes.device_bytes = least.ranks[rank].device_bytes;
      lean.mean += budget.fullness(bytes.device_bytes, bytes.host_bytes) / static_cast<double>(least.ranks.size());
    }
    // More data ranks do not close the gap that lowering has shown between such a plan and its estimate.
    const double gap = gaps_.contains(kind_of(*own.layout)) ? gaps_.at(kind_of(*own.layout)) : usual_gap();
    lean.fullness = fullness(budget, own.estimate) + gap * tuning::share_of_gap_that_stays;
    return lean;
  }

  void balance(Lean& lean) {
    ParallelLayout& layout = *lean.candidate.layout;
    if (layout.plan().mesh.pipeline == 1 || !catalogue_.request.settings.parallel.stage_layers.empty()) return;
    std::optional<ParallelLayout> moved =
        recut(layout, lean.candidate.recipe, budget_of(layout), {}, true, catalogue_.effort);
    if (!moved) return;
    if (Lean other = leanest(std::move(*moved)); other.fullness < lean.fullness) lean = std::move(other);
  }

  Catalogue& catalogue_;
  Fill fill_;
  std::map<std::pair<int, int>, std::vector<PricedModel*>> solutions_;  // By tensor and context ranks.
  int64_t lowered_ = 0;                                                 // In effort.
  std::map<std::tuple<int, int, int, int, Sharder>, double> gaps_;      // As shares of the budget.
};

}  // namespace

PlannedModel leanest_plan(Catalogue& catalogue, const std::vector<Plan>& configs, Fill fill) {
  std::vector<Plan> plainest = configs;
  const auto axes = [](const Plan& config) { return config.mesh.sizes(); };
  plainest.erase(std::ranges::unique(plainest, {}, axes).begin(), plainest.end());
  return LeanSearch(catalogue, fill).run(plainest, true).value();
}

// Divisibility can rule out any count, so each is tried in turn: any within a node, and then whole nodes.
std::string advise_on_ranks(Catalogue& catalogue) {
  const PlanRequest& request = catalogue.request;
  const ParallelSettings& pins = request.settings.parallel;
  if (pins.pipeline && pins.data && pins.tensor) return "The deck pins the whole mesh, and so the number of ranks";
  const int64_t ranks = request.resources.ranks(), most = std::max(most_ranks, 4 * ranks);
  const int64_t unit = int64_t{pins.pipeline.value_or(1)} * pins.data.value_or(1) * pins.tensor.value_or(1);
  const int node_ranks = catalogue.node_ranks();
  LeanSearch search(catalogue, Fill::whole);
  std::optional<int64_t> fewest;
  for (int64_t count = ranks + unit; count <= most && !fewest; count += unit) {
    if (count > node_ranks && count % node_ranks != 0) continue;
    std::vector<Plan> configs;
    try {
      configs = list_parallel_configs(request, catalogue.outline, static_cast<int>(count), true);
    } catch (const Error& error) {  // The deck's pins or the model's sizes rule this count out.
      if (error.status() != ExitStatus::bad_input) throw;
    }
    for (Plan& config : configs) config.cluster.node_devices = static_cast<int>(std::min<int64_t>(node_ranks, count));
    if (search.run(configs, false)) fewest = count;
  }
  if (!fewest) return fmt::format("More ranks would not be enough, up to {}", most);
  const bool shared = request.resources.target.kind == DeviceKind::cpu;
  return fmt::format("It fits on {} ranks that each have as much memory{}", *fewest,
                     shared ? fmt::format(", {}; more ranks on the same hosts would have less",
                                          format_bytes(request.resources.host_bytes))
                            : "");
}

}  // namespace tessera::planner
