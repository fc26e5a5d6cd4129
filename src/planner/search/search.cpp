// Branch and bound. Each piece of work narrows a set of plans down, and adds work with a tighter bound: from a mesh to
// its microbatch sizes, their layouts, and those layouts' candidates, of which the last step is a simulation.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "../tuning.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/stopwatch.hpp"
#include "trials.hpp"

namespace tessera::planner {
namespace {

using lowering::Backward;

class Search {
 public:
  Search(Catalogue& catalogue, const std::vector<Plan>& configs, Fill fill)
      : catalogue_(catalogue),
        request_(catalogue.request),
        backward_(request_.training ? Backward::whole : Backward::none),
        trials_(catalogue, agenda_, fill) {
    for (const Plan& config : configs) {
      MeshSearch& mesh =
          meshes_[{-config.mesh.data(), config.mesh.pipeline, config.mesh.expert(), config.mesh.context()}];
      for (const int64_t size : catalogue.microbatch_sizes(config)) mesh.configs[size].push_back(&config);
    }
    PricedModel& first =
        *catalogue.regular(configs.front(), catalogue.microbatch_sizes(configs.front()).back()).front();
    layered_ = first.is_layered();
    trials_.measure_pinned_recomputation(first);
    if (uses_solver(request_.settings.parallel) && request_.resources.ranks() > 1)
      sample_seconds_ = catalogue.least_sample_seconds();
    for (auto& [sizes, mesh] : meshes_) open_mesh(mesh);
  }

  // Whether a plan that fits turns up early. `run` goes on from there.
  bool finds_one_soon() {
    while (!agenda_.choice() && share_spent() < tuning::share_before_leanest && advance()) {
    }
    return agenda_.choice().has_value();
  }

  std::optional<PlannedModel> run() {
    for (search(); agenda_.choice(); search()) {
      Candidate& winner = *trials_.simulated()[*agenda_.choice()];
      const Sharder sharder = winner.layout->model().sharder;
      PlannedModel model = catalogue_.lower(winner.plan(), sharder, Entries::all);
      if (!trials_.budget_of(*winner.layout).allows(model.compiled)) {  // Evaluation may need a little more.
        winner.fits = false;
        agenda_.withdraw(*agenda_.choice());
        continue;
      }
      predict(request_, catalogue_.rates, model);
      model.search_complete =
          trials_.complete() && !agenda_.has_work(Agenda::listing) && !agenda_.has_work(Agenda::trial);
      const int64_t limit = catalogue_.effort + tuning::effort_for_runners_up;
      while (trials_.listed_meshes() <= std::min(runners_up_on_other_meshes, meshes_.size() - 1) &&
             catalogue_.effort < limit && agenda_.advance_anyway(Agenda::listing)) {
      }
      model.alternatives = list_alternatives(winner, trials_.candidates());
      return model;
    }
    return std::nullopt;
  }

 private:
  // What bounds the time of a microbatch of one size, for each of its samples.
  struct SampleSeconds {
    double forward = INFINITY, all = INFINITY;
  };
  struct MeshSearch {
    std::map<int64_t, std::vector<const Plan*>> configs;  // By microbatch size.
    std::map<int64_t, SampleSeconds> priced;
    double kept = 0;  // The share of the budget that one sample would keep in all stages.
    int fruitless_solutions = 0, solutions = 0;
  };

  double leading_seconds() const { return agenda_.choice() ? agenda_.merit(*agenda_.choice()).seconds : INFINITY; }

  // Layers are unequal, so bounds that share them out evenly are looser for deeper pipelines.
  double delay_of(const Plan& config) const {
    const double depth =
        (config.mesh.pipeline - 1) * std::sqrt(config.virtual_stages.value_or(1)) / catalogue_.outline.sections;
    return trials_.pinned_delay() * (1 + (layered_ ? tuning::delay_of_depth * depth : 0));
  }

  double share_spent() const {
    return static_cast<double>(catalogue_.effort) / static_cast<double>(catalogue_.most_effort);
  }

  // False if nothing is left to do.
  bool advance_to(double share) {
    while (share_spent() < share) {
      if (!advance()) return false;
    }
    return true;
  }

  void search() {
    if (!advance_to(tuning::share_before_focus)) return;
    // Other schedules and microbatches on the best mesh are the likeliest gain, and what an expert would try.
    if (agenda_.choice()) {
      const auto shared = std::exchange(efforts_, {});
      agenda_.focus(agenda_.merit(*agenda_.choice()).mesh);
      advance_to(1);
      agenda_.focus(std::nullopt);
      efforts_ = shared;
    }
    if (!advance_to(1)) return;
    for (int tries = 0; tries < tuning::most_trials_without_offload && trials_.try_without_offload();) ++tries;
  }

  // False if nothing is left to do.
  bool advance() {
    if (share_spent() >= next_dive_ && agenda_.expected(Agenda::listing) < tuning::reach_of_dive * leading_seconds()) {
      agenda_.dive();
      next_dive_ = share_spent() + 1.0 / tuning::most_dives;
    }
    const int64_t before = catalogue_.effort;
    const std::optional<Agenda::Kind> kind = agenda_.advance(allowed_work());
    if (!kind) return !agenda_.is_focused() && trials_.add_nearby_cuts();
    efforts_.at(*kind) += catalogue_.effort - before;
    report_progress();
    return true;
  }

  // Shares the effort out among the kinds of work.
  std::array<bool, Agenda::kind_count> allowed_work() {
    const auto spent = [&](Agenda::Kind kind) {
      return static_cast<double>(efforts_.at(kind)) /
             static_cast<double>(std::min(catalogue_.most_effort, tuning::most_effort));
    };
    const bool found = agenda_.choice().has_value();
    // The better the plans that are known, the more can be passed over.
    if (spent(Agenda::trial) * (found ? 2 : 1) <= spent(Agenda::listing) &&
        agenda_.expected(Agenda::trial) < tuning::reach_of_early_trial * agenda_.expected(Agenda::listing))
      return {false, false, false, true};
    std::array allowed = {spent(Agenda::listing) < tuning::share_of_listing * (found ? 1 : 2),
                          spent(Agenda::solving) < tuning::share_of_solver,
                          spent(Agenda::cutting) < tuning::share_of_cutting, true};
    const double leader = leading_seconds();
    for (const Agenda::Kind kind : {Agenda::listing, Agenda::solving, Agenda::cutting}) {
      const double reach = kind == Agenda::solving ? tuning::reach_of_solver_in_time : 1;
      if (!allowed.at(kind) && agenda_.expected(Agenda::trial) >= leader)
        allowed.at(kind) = agenda_.expected(kind) < reach * leader;
    }
    // What moving cuts promises is the least certain.
    if (spent(Agenda::cutting) >= tuning::share_of_cutting && agenda_.expected(Agenda::listing) < leader)
      allowed.at(Agenda::cutting) = false;
    // The solver's bounds are loose, so it would take all the effort if no plan of Megatron's were known first.
    const auto goes_on = [&](Agenda::Kind kind) { return allowed.at(kind) && agenda_.has_work(kind); };
    if (share_spent() < tuning::share_before_solver && efforts_.at(Agenda::solving) == 0 &&
        (goes_on(Agenda::listing) || goes_on(Agenda::trial)))
      allowed.at(Agenda::solving) = false;
    return allowed;
  }

  void report_progress() {
    heartbeat();
    if (since_report_.seconds() < tuning::seconds_before_progress) return;
    since_report_ = {};
    const std::optional<int> choice = agenda_.choice();
    note_progress(fmt::format(
        "planning: {} plans estimated and {} simulated, {}; at least {}% done", trials_.candidates().size(),
        trials_.simulated().size(),
        choice ? fmt::format("the best at {:.4g} s a step", agenda_.merit(*choice).seconds) : "none fits yet",
        std::min<int64_t>(100 * catalogue_.effort / catalogue_.most_effort, 99)));
  }

  // No backward pass starts before one microbatch has gone forward through all stages.
  double least_seconds(const Plan& config, int64_t size, SampleSeconds each) const {
    const int64_t samples = ceil_divide(request_.settings.train.batch_size, config.mesh.data());
    const double share = static_cast<double>(ceil_divide(samples, size)) / config.mesh.pipeline;
    return static_cast<double>(size) * std::max(share * each.all, each.forward + share * (each.all - each.forward));
  }

  SampleSeconds sample_seconds(PricedModel& model, const Mesh& mesh) const {
    SampleSeconds own = {0, 0};
    for (int section = 0; section < model.sections(); ++section) {
      for (int pass = 0; pass < pass_count; ++pass) {
        const PassPrice& price = model.price(section, {}, backward_, mesh.pipeline > 1).passes.at(pass);
        // Any section might be the first of a stage, whose wait another action could fill.
        const double seconds =
            (price.seconds - (mesh.pipeline > 1 ? price.lead : 0)) / static_cast<double>(model.microbatch_size);
        own = {own.forward + (pass == 0 ? seconds : 0), own.all + seconds};
      }
    }
    return own;
  }

  void price_size(MeshSearch& mesh, int64_t size) {
    SampleSeconds& least = mesh.priced[size];
    const Plan& config = *mesh.configs.at(size).front();
    for (PricedModel* model : catalogue_.regular(config, size)) {
      const SampleSeconds own = sample_seconds(*model, config.mesh);
      least = {std::min(least.forward, own.forward), std::min(least.all, own.all)};
    }
  }

  // What one section keeps grows with the microbatch, and no recomputation spares it.
  void drop_sizes_that_cannot_fit(MeshSearch& mesh) {
    const auto& [smallest, configs] = *mesh.configs.begin();
    double least = INFINITY;
    for (PricedModel* model : catalogue_.regular(*configs.front(), smallest)) {
      const bool may_recompute = request_.training && request_.settings.memory.recompute != Recompute::none;
      double largest = 0, sum = 0;
      for (int section = 0; section < model->sections(); ++section) {
        const auto kept = [&](std::optional<Recomputation> kind) {
          return model->price(section, kind, backward_, false).kept;
        };
        largest = std::max(largest, kept(may_recompute ? std::optional(Recomputation::selective) : std::nullopt));
        if (!may_recompute || !model->is_layered())
          sum += kept(may_recompute ? std::optional(Recomputation::whole) : std::nullopt);
      }
      least = std::min(least, std::max(largest, sum / configs.front()->mesh.pipeline) / static_cast<double>(smallest));
    }
    const auto limit =
        static_cast<double>(catalogue_.budget(*configs.front(), Sharder::megatron, Fill::whole).device_bytes());
    mesh.kept =
        catalogue_.layout(*configs.front(), *catalogue_.regular(*configs.front(), smallest).front()).kept_bytes() /
        limit / static_cast<double>(smallest);
    std::erase_if(mesh.configs, [&](const auto& own) { return least * static_cast<double>(own.first) > limit; });
  }

  // A sample takes no less time in a smaller microbatch, so the largest bounds them all.
  void open_mesh(MeshSearch& mesh) {
    drop_sizes_that_cannot_fit(mesh);
    if (mesh.configs.empty()) return;
    price_size(mesh, mesh.configs.rbegin()->first);
    for (auto own = mesh.configs.rbegin(); own != mesh.configs.rend(); ++own) add_size(mesh, own->first, 0);
  }

  void add_size(MeshSearch& mesh, int64_t size, double known) {
    const Plan& config = *mesh.configs.at(size).front();
    const double seconds = least_seconds(config, size, mesh.priced.lower_bound(size)->second);
    if (seconds <= known) return open_size(mesh, size);
    agenda_.add(Agenda::listing, trials_.merit(seconds, config, size, Sharder::megatron), seconds * delay_of(config),
                [this, &mesh, size, seconds] { add_size(mesh, size, seconds); });
    if (known == 0 && sample_seconds_ > 0 && config.mesh.wide_axes() != 0)
      add_solver(mesh, size,
                 std::sqrt(seconds * perfect_merit(config, size).seconds) *
                     std::pow(std::max(mesh.kept * static_cast<double>(size), 1.0), tuning::delay_of_recomputation),
                 0);
  }

  void open_size(MeshSearch& mesh, int64_t size) {
    price_size(mesh, size);
    for (PricedModel* model : catalogue_.regular(*mesh.configs.at(size).front(), size)) add_layouts(mesh, *model);
  }

  // No strategies do better than to share one device's work out perfectly.
  Merit perfect_merit(const Plan& config, int64_t size) const {
    const double seconds =
        least_seconds(config, size, {0, sample_seconds_ * config.mesh.data() / config.mesh.size(all_axes)});
    return trials_.merit(seconds, config, size, Sharder::solver);
  }

  // The meshes take turns.
  void add_solver(MeshSearch& mesh, int64_t size, double expected, int turn) {
    const Plan& config = *mesh.configs.at(size).front();
    agenda_.add(Agenda::solving, perfect_merit(config, size),
                expected * delay_of(config) * std::pow(tuning::delay_of_another_solution, turn + 1),
                [=, this, &mesh, &config] {
                  if (mesh.solutions > turn) return add_solver(mesh, size, expected, mesh.solutions);
                  if (mesh.fruitless_solutions == tuning::most_fruitless_solutions) return;
                  ++mesh.solutions;
                  ++mesh.fruitless_solutions;
                  price_size(mesh, size);
                  for (PricedModel* model : catalogue_.solved(config, size)) {
                    add_layouts(mesh, *model);
                    const SampleSeconds own = sample_seconds(*model, config.mesh);
                    if (own.all * tuning::least_gain > mesh.priced.at(size).all) continue;
                    mesh.fruitless_solutions = 0;
                    port(*model, config.mesh, own);
                  }
                });
  }

  // A solution that beats Megatron's strategies may do so on any mesh with its tensor axis.
  void port(const PricedModel& solution, const Mesh& source, SampleSeconds each) {
    std::string splits = fmt::format("{} {}", source.tensor(), source.context());
    for (const Strategy& strategy : solution.strategies) splits += strategy.factors[source.tensor_axis()];
    if (source.tensor() == 1 || source.expert() > 1 || !ported_.insert(splits).second) return;
    for (auto& [sizes, mesh] : meshes_) {
      for (const auto& [size, configs] : mesh.configs) {
        const Plan& config = *configs.front();
        if (config.mesh.tensor() != source.tensor() || config.mesh.context() != source.context()) break;
        agenda_.add(Agenda::listing, perfect_merit(config, size), least_seconds(config, size, each) * delay_of(config),
                    [this, &solution, &config, &mesh = mesh, size = size] {
                      if (PricedModel* model = catalogue_.ported(solution, config, size)) add_layouts(mesh, *model);
                    });
      }
    }
  }

  void add_layouts(MeshSearch& mesh, PricedModel& model) {
    const int64_t size = model.microbatch_size;
    const std::vector<const Plan*>& configs = mesh.configs.at(size);
    const auto plainest = std::make_shared<ParallelLayout>(catalogue_.layout(*configs.front(), model));
    const Plan& plan = plainest->plan();
    const SampleSeconds each = sample_seconds(model, plan.mesh);
    trials_.add_layout(plainest);
    // On one pipeline rank, stages serve only to fetch state less often.
    if (plan.mesh.pipeline == 1 && configs.size() > 1 && (plan.microbatches == 1 || trials_.has_room(*plainest)))
      return;
    for (const Plan* config : std::span(configs).subspan(1)) {
      const int stages = config->virtual_stages.value_or(1);
      const double idle = (plan.mesh.pipeline - 1.0) / std::max(stages - 1, 1) / plan.microbatches;
      const bool chosen = request_.settings.parallel.virtual_stages || !request_.settings.parallel.stage_layers.empty();
      const bool differs = plan.mesh.pipeline == 1
                               ? std::has_single_bit(static_cast<unsigned>(stages)) || config == configs.back()
                               : stages <= tuning::usual_virtual_stages || idle >= tuning::idle_worth_another_stage;
      if (!chosen && !differs) continue;
      const double seconds = least_seconds(*config, size, each);
      agenda_.add(Agenda::listing, trials_.merit(seconds, *config, size, model.sharder),
                  seconds * trials_.delay_for_memory(*plainest) * delay_of(*config) / trials_.pinned_delay(),
                  [this, config, &model] {
                    trials_.add_layout(std::make_shared<ParallelLayout>(catalogue_.layout(*config, model)));
                  });
    }
  }

  Catalogue& catalogue_;
  const PlanRequest& request_;
  Backward backward_;
  bool layered_ = false;
  double sample_seconds_ = 0;  // 0 without the solver.
  std::map<Mesh::Sizes, MeshSearch> meshes_;
  Agenda agenda_;
  Trials trials_;
  std::array<int64_t, Agenda::kind_count> efforts_{};
  double next_dive_ = 1.0 / tuning::most_dives;  // A share of the effort.
  std::set<std::string> ported_;
  Stopwatch since_report_;
};

}  // namespace

PlannedModel search_plans(const PlanRequest& request, const std::vector<Plan>& configs, const Cluster& rates,
                          std::optional<int64_t> library_bytes) {
  Catalogue catalogue(request, rates, library_bytes);
  const auto fits = [&](const PlannedModel& model, Fill fill) {
    return Budget(request, model.library_bytes, fill).allows(model.compiled);
  };
  std::optional<Search> search(std::in_place, catalogue, configs, Fill::usual);
  if (search->finds_one_soon()) {
    if (std::optional<PlannedModel> best = search->run()) return std::move(*best);
  }
  // The leanest plan shows whether the budget's spare share is needed.
  const int64_t spent = catalogue.effort;
  PlannedModel leanest = leanest_plan(catalogue, configs, Fill::usual);
  const bool needs_spare = !fits(leanest, Fill::usual);
  catalogue.effort = needs_spare ? 0 : spent;
  if (needs_spare) search.emplace(catalogue, configs, Fill::whole);
  std::optional<PlannedModel> best = search->run();
  if (!best && !fits(leanest, Fill::whole)) leanest = leanest_plan(catalogue, configs, Fill::whole);
  if (!fits(leanest, Fill::whole)) {
    if (best) return std::move(*best);
    refuse("{}\n{}", Budget(request, leanest.library_bytes, Fill::whole).objection(leanest),
           advise_on_ranks(catalogue));
  }
  // It ignores speed, so it is the answer only if the search found no better.
  predict(request, rates, leanest);
  leanest.search_complete = false;
  return best && best->step_seconds <= leanest.step_seconds * tuning::simplicity_margin ? std::move(*best)
                                                                                        : std::move(leanest);
}

}  // namespace tessera::planner
