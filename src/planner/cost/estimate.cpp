#include "estimate.hpp"

#include <algorithm>
#include <cmath>

namespace tessera::planner {
namespace {

// What a placement does with a pipeline rank's state, as shares of it.
struct Shares {
  double gathered = 1;  // Copies of weights that stay from one use to the next.
  double summed = 1;    // Copies of gradients that stay until the last microbatch.
  double offloaded = 0, weights_on_host = 0;
};

class RankEstimator {
 public:
  RankEstimator(const Candidate& candidate, const Cluster& rates, bool training, int pipeline_rank, int held)
      : candidate_(candidate),
        options_(candidate.placement),
        sections_(candidate.model->sections),
        rates_(rates),
        training_(training),
        microbatches_(candidate.microbatches) {
    const Cuts& cuts = *candidate.cuts;
    const std::vector<int>& stages = cuts.stages[pipeline_rank];
    in_flight_ = static_cast<double>(held) / static_cast<double>(stages.size());
    microbatch_share_ = 1.0 / cuts.copies;
    for (const int stage : stages) {
      const bool last = stage + 1 == std::ssize(cuts.starts);
      const int end = last ? static_cast<int>(sections_.size()) : cuts.starts[stage + 1];
      for (int section = cuts.starts[stage]; section < end; ++section) own_.push_back(section);
      if (stage > 0) add_messages(sections_[cuts.starts[stage]].received, pipeline_rank);
      if (!last) add_messages(sections_[end].received, pipeline_rank);
    }
    for (const int section : own_) add(sections_[section]);
    if (cuts.copies > 1) shared_ += state_.gradient_shards;
  }

  // `limit` is in estimated bytes: the caller has taken the correction off.
  Estimate run(double limit, std::set<int>& recomputed) {
    const Shares least = least_shares();
    if (training_ && candidate_.recompute != Recompute::none) recompute(limit - state_bytes(least), recomputed);
    const Shares shares = with_room(least, limit - other_bytes());
    Estimate own = times(shares);
    own.device_bytes = other_bytes() + state_bytes(shares);
    own.host_bytes = microbatches_ * candidate_.model->feed_bytes + shares.weights_on_host * state_.weight_shards +
                     shares.offloaded * (state_.optimizer + state_.gradient_shards) +
                     (candidate_.config->compute == DType::f32 ? shares.offloaded - shares.weights_on_host : 0) *
                         state_.weight_shards;
    return own;
  }

  double microbatch_seconds() const { return microbatch_share_ * (kernels_ + conversions_ + recomputed_); }
  double message_seconds() const { return messages_; }

 private:
  const Link& pipeline_link(int pipeline_rank, int other) const {
    const int ranks = candidate_.config->mesh.size(all_axes);
    return rates_.link_between(pipeline_rank * ranks, other * ranks + ranks - 1);
  }

  void add_messages(double bytes, int pipeline_rank) {
    if (candidate_.config->mesh.pipeline == 1) return;
    messages_ +=
        pipeline_link(pipeline_rank, pipeline_rank == 0 ? 1 : pipeline_rank - 1).seconds(static_cast<int64_t>(bytes));
    message_bytes_ += bytes;
  }

  void add(const SectionPrice& section) {
    kernels_ += section.kernels.total();
    conversions_ += section.conversions.total();
    saved_ += section.saved;
    transient_ = std::max(transient_, section.transient + section.received);
    state_.add(section.state);
    if (section.tied.weight_shards > 0 && std::ranges::count(own_, section.tied_section) == 0) {
      state_.add(section.tied);
      shared_ += section.tied.gradient_shards;
    }
    for (const StatePrice& part : {section.state, section.tied}) {
      if (part.bytes() > largest_.bytes()) largest_ = part;
    }
  }

  double other_bytes() const {
    // When a block is recomputed, the later blocks have freed their activations, and it reuses that memory.
    const double repeated = std::max(recomputed_bytes_ - (saved_ - recomputed_inputs_), 0.0);
    return microbatches_ * candidate_.model->feed_bytes + in_flight_ * saved_ + repeated + transient_ + message_bytes_;
  }

  // The last section holds the loss, whose forward pass cannot be repeated.
  void recompute(double room, std::set<int>& recomputed) {
    const bool all = candidate_.recompute == Recompute::full;
    const auto gain = [&](int section) { return sections_[section].saved - sections_[section].received; };
    const auto cost = [&](int section) {
      return sections_[section].kernels.forward + sections_[section].conversions.forward;
    };
    // A schedule that defers weight gradients keeps recomputed activations until then, which saves nothing.
    const bool saves = !candidate_.cuts->splits_backward;
    if (!all && (other_bytes() <= room || !saves)) return;
    std::vector<int> order = own_;
    std::erase_if(order, [&](int section) { return section + 1 == std::ssize(sections_) || gain(section) <= 0; });
    // A coarse key leaves similar blocks in model order. The last is best not recomputed: backward needs it first.
    std::ranges::stable_sort(order, {}, [&](int section) { return std::ilogb(cost(section) / gain(section)); });
    for (const int section : order) {
      if (!all && other_bytes() <= room) return;
      recomputed.insert(section);
      recomputed_ += cost(section);
      if (!saves) continue;
      saved_ -= gain(section);
      recomputed_inputs_ += sections_[section].received;
      recomputed_bytes_ = std::max(recomputed_bytes_, sections_[section].saved);
    }
  }

  double state_bytes(const Shares& shares) const {
    // With one microbatch, a gradient is reduced as soon as it is made.
    const double summed = microbatches_ > 1 ? shares.summed : 0;
    const auto gradient = [&](const StatePrice& part) {
      return part.gradient_copies + shares.offloaded * part.gradient_shards;
    };
    return (1 - shares.weights_on_host) * state_.weight_shards + shares.gathered * state_.weight_copies +
           (1 - shares.offloaded) * (state_.optimizer + state_.gradient_shards) + summed * gradient(state_) +
           (1 - summed) * gradient(largest_) + (1 - shares.gathered) * largest_.weight_copies +
           shares.weights_on_host * largest_.weight_shards;
  }

  // What the placement takes with no room to spare.
  Shares least_shares() const {
    const double summed = options_.reduce_gradients == ReduceGradients::step ? 1 : 0;
    if (options_.policy == "auto") return {0, summed, 1, 1};
    return {1 - options_.shard_param_frac, summed, options_.offload_optim_frac, options_.offload_param_frac};
  }

  // Spends the room as the policies do, on one share after another.
  Shares with_room(Shares shares, double room) const {
    const auto move = [&](double Shares::*share, double goal) {
      const double before = shares.*share, taken = state_bytes(shares);
      shares.*share = goal;
      if (const double wanted = state_bytes(shares); wanted > std::max(room, taken))
        shares.*share = before + (goal - before) * std::max(room - taken, 0.0) / (wanted - taken);
    };
    const bool may_sum = options_.reduce_gradients == ReduceGradients::automatic;
    if (options_.policy != "auto") {
      if (may_sum) move(&Shares::summed, 1 - options_.shard_param_frac);
      return shares;
    }
    move(&Shares::weights_on_host, 0);
    if (!options_.prefer_whole_copies) move(&Shares::offloaded, 0);
    move(&Shares::gathered, 1);
    if (may_sum) move(&Shares::summed, 1);
    move(&Shares::offloaded, 0);
    return shares;
  }

  Estimate times(const Shares& shares) const {
    const double visits = microbatches_ * microbatch_share_, uses = (training_ ? 2 : 1) * visits;
    const double repeats = 1 + (1 - shares.summed) * std::max(visits - 1, 0.0);
    const double collectives =
        state_.gather_seconds * (shares.gathered * (training_ ? 1 : 0) + (1 - shares.gathered) * uses) +
        state_.reduce_seconds * repeats;
    const double to_host = shares.offloaded * state_.gradient_shards * repeats / rates_.host_link.bandwidth;
    const double to_device = shares.weights_on_host * state_.weight_shards * uses / rates_.host_link.bandwidth;
    const bool overlaps = communication_overlaps(rates_);
    // A transfer made once a step overlaps one microbatch at most, and its first and last chunks overlap nothing.
    const auto exposed = [&](double seconds, double once) {
      if (!overlaps) return seconds;
      const double cover = (once < seconds && options_.max_prefetch > 0 ? microbatches_ : 1) * microbatch_seconds();
      return std::max({seconds - 0.8 * cover, seconds / 32, once / 8});
    };
    Estimate own{
        .kernels = visits * kernels_, .recomputation = visits * recomputed_, .conversions = visits * conversions_};
    // Unless it holds every microbatch, a stage's next action often waits for the answer to its last message.
    const double hideable = in_flight_ < microbatches_ ? 0.5 : 0.9;
    own.messages = visits * messages_ -
                   (overlaps ? std::min(hideable * visits * messages_, microbatches_ * microbatch_seconds()) : 0);
    own.reductions = exposed(collectives, state_.gather_seconds + state_.reduce_seconds) +
                     shared_ / pipeline_link(0, candidate_.config->mesh.pipeline - 1).bandwidth;
    own.offload = exposed(overlaps ? std::max(to_host, to_device) : to_host + to_device, to_host / repeats);
    if (!training_) return own;
    // The gradient is zeroed, its norm taken, and the optimizer's state read and written.
    const double stepped = 2 * (state_.optimizer + state_.weight_shards + state_.gradient_shards);
    const double zeroed = repeats * std::max(state_.gradient_copies, shares.offloaded * state_.gradient_shards);
    own.kernels += (zeroed + (1 - shares.offloaded) * stepped) / rates_.device.memory_bandwidth;
    own.offload += shares.offloaded * stepped / rates_.host.memory_bandwidth;
    return own;
  }

  const Candidate& candidate_;
  const PlacementOptions& options_;
  const std::vector<SectionPrice>& sections_;
  const Cluster& rates_;
  bool training_;
  double microbatches_;
  double in_flight_ = 0;         // Microbatches in flight: those whose activations a stage holds at once.
  double microbatch_share_ = 0;  // The share of the microbatches that each stage of this rank runs.
  std::vector<int> own_;
  double kernels_ = 0, conversions_ = 0, recomputed_ = 0, messages_ = 0;  // Seconds a microbatch.
  // Bytes.
  double saved_ = 0, recomputed_bytes_ = 0, recomputed_inputs_ = 0, transient_ = 0, message_bytes_ = 0, shared_ = 0;
  StatePrice state_, largest_;
};

}  // namespace

DetailedEstimate estimate_step(const Candidate& candidate, const Cluster& rates, bool training,
                               const std::vector<double>& corrections) {
  const ScheduleEstimate schedule = estimate_schedule(candidate.schedule_request());
  const int pipeline_ranks = candidate.config->mesh.pipeline;
  DetailedEstimate result;
  double device_bytes = 0, host_bytes = 0, all_stages = 0, slowest = 0, all_messages = 0;
  for (int pipeline_rank = 0; pipeline_rank < pipeline_ranks; ++pipeline_rank) {
    const double correction = corrections.empty() ? 0 : corrections[pipeline_rank];
    RankEstimator estimator(candidate, rates, training, pipeline_rank, schedule.held[pipeline_rank]);
    const Estimate own =
        estimator.run(static_cast<double>(candidate.placement.device_bytes) - correction, result.recomputed);
    if (own.seconds() > result.estimate.seconds()) {
      result.estimate = own;
      slowest = estimator.microbatch_seconds();
    }
    result.device_bytes.push_back(own.device_bytes);
    device_bytes = std::max(device_bytes, own.device_bytes + correction);
    host_bytes = std::max(host_bytes, own.host_bytes);
    all_stages += estimator.microbatch_seconds();
    all_messages += estimator.message_seconds();
  }
  if (pipeline_ranks > 1) {
    result.estimate.idle = schedule.idle * (all_stages - slowest) / (pipeline_ranks - 1);
    result.estimate.messages += all_messages / candidate.cuts->copies;  // The pipeline fills and drains through them.
  }
  result.estimate.device_bytes = device_bytes;
  result.estimate.host_bytes = host_bytes;
  return result;
}

}  // namespace tessera::planner
