#include "estimate.hpp"

#include <algorithm>
#include <cmath>

namespace tessera::planner {
namespace {

// What a placement does with a device's state, as shares of it.
struct Shares {
  double gathered = 1;  // Copies of weights that stay from one use to the next.
  double summed = 1;    // Copies of gradients that stay until the last microbatch.
  double offloaded = 0, weights_on_host = 0;
};

class DeviceEstimator {
 public:
  DeviceEstimator(const Candidate& candidate, const Cluster& rates, bool training, int device, int held)
      : candidate_(candidate),
        options_(candidate.placement),
        sections_(candidate.model->sections),
        rates_(rates),
        training_(training),
        microbatches_(candidate.microbatches) {
    const Cuts& cuts = *candidate.cuts;
    const std::vector<int>& stages = cuts.stages[device];
    held_ = static_cast<double>(held) / static_cast<double>(stages.size());
    turns_ = 1.0 / cuts.copies;
    for (const int stage : stages) {
      const bool last = stage + 1 == std::ssize(cuts.starts);
      const int end = last ? static_cast<int>(sections_.size()) : cuts.starts[stage + 1];
      for (int section = cuts.starts[stage]; section < end; ++section) own_.push_back(section);
      if (stage > 0) add_messages(sections_[cuts.starts[stage]].received, device);
      if (!last) add_messages(sections_[end].received, device);
    }
    for (const int section : own_) add(sections_[section]);
    if (cuts.copies > 1) shared_ += state_.gradient_shards;
  }

  // `limit` is in the estimate's own terms.
  Estimate run(double limit, std::set<int>& recomputed) {
    const Shares least = least_shares();
    if (training_ && candidate_.recompute != Recompute::none) recompute(limit - state_bytes(least), recomputed);
    const Shares shares = with_room(least, limit - other_bytes());
    Estimate own = times(shares);
    own.device_bytes = other_bytes() + state_bytes(shares);
    own.host_bytes = microbatches_ * candidate_.model->feed_bytes + shares.weights_on_host * state_.weight_shards +
                     shares.offloaded * (state_.optimizer + state_.gradient_shards) +
                     (candidate_.layout->compute == DType::f32 ? shares.offloaded - shares.weights_on_host : 0) *
                         state_.weight_shards;
    return own;
  }

  double microbatch_seconds() const { return turns_ * (kernels_ + conversions_ + repeated_); }
  double message_seconds() const { return messages_; }

 private:
  const Link& pipeline_link(int device, int other) const {
    const int ranks = candidate_.layout->mesh.size(both_axes);
    return rates_.link_between(device * ranks, other * ranks + ranks - 1);
  }

  void add_messages(double bytes, int device) {
    if (candidate_.layout->mesh.pipeline == 1) return;
    messages_ += pipeline_link(device, device == 0 ? 1 : device - 1).seconds(static_cast<int64_t>(bytes));
    passing_messages_ += bytes;
  }

  void add(const SectionPrice& section) {
    kernels_ += section.kernels.total();
    conversions_ += section.conversions.total();
    saved_ += section.saved;
    passing_ = std::max(passing_, section.passing + section.received);
    state_.add(section.state);
    if (section.borrowed.weight_shards > 0 && std::ranges::count(own_, section.lender) == 0) {
      state_.add(section.borrowed);
      shared_ += section.borrowed.gradient_shards;
    }
    for (const StatePrice& part : {section.state, section.borrowed}) {
      if (part.bytes() > largest_.bytes()) largest_ = part;
    }
  }

  double other_bytes() const {
    // The later blocks, which are not recomputed, have given up their room by the time that one is.
    const double repeated = std::max(repeated_bytes_ - (saved_ - repeated_inputs_), 0.0);
    return microbatches_ * candidate_.model->feed_bytes + held_ * saved_ + repeated + passing_ + passing_messages_;
  }

  // The last section holds the loss, whose forward pass cannot be repeated.
  void recompute(double room, std::set<int>& recomputed) {
    const bool all = candidate_.recompute == Recompute::full;
    const auto gain = [&](int section) { return sections_[section].saved - sections_[section].received; };
    const auto cost = [&](int section) {
      return sections_[section].kernels.forward + sections_[section].conversions.forward;
    };
    // What is recomputed would stay until the weight gradient, which such a schedule puts off.
    const bool saves = !candidate_.cuts->splits_backward;
    if (!all && (other_bytes() <= room || !saves)) return;
    std::vector<int> order = own_;
    std::erase_if(order, [&](int section) { return section + 1 == std::ssize(sections_) || gain(section) <= 0; });
    // Coarse, so that blocks that are nearly alike are taken in order: the last is best kept, being needed first.
    std::ranges::stable_sort(order, {}, [&](int section) { return std::ilogb(cost(section) / gain(section)); });
    for (const int section : order) {
      if (!all && other_bytes() <= room) return;
      recomputed.insert(section);
      repeated_ += cost(section);
      if (!saves) continue;
      saved_ -= gain(section);
      repeated_inputs_ += sections_[section].received;
      repeated_bytes_ = std::max(repeated_bytes_, sections_[section].saved);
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
    const double visits = microbatches_ * turns_, uses = (training_ ? 2 : 1) * visits;
    const double repeats = 1 + (1 - shares.summed) * std::max(visits - 1, 0.0);
    const double collectives =
        state_.gather_seconds * (shares.gathered * (training_ ? 1 : 0) + (1 - shares.gathered) * uses) +
        state_.reduce_seconds * repeats;
    const double to_host = shares.offloaded * state_.gradient_shards * repeats / rates_.host_link.bandwidth;
    const double to_device = shares.weights_on_host * state_.weight_shards * uses / rates_.host_link.bandwidth;
    const bool overlaps = communication_overlaps(rates_);
    // What happens once a step hides behind one microbatch at most, and its first and last chunks behind nothing.
    const auto exposed = [&](double seconds, double once) {
      if (!overlaps) return seconds;
      const double cover = (once < seconds && options_.max_prefetch > 0 ? microbatches_ : 1) * microbatch_seconds();
      return std::max({seconds - 0.8 * cover, seconds / 32, once / 8});
    };
    Estimate own{
        .kernels = visits * kernels_, .recomputation = visits * repeated_, .conversions = visits * conversions_};
    // Unless it holds every microbatch, a stage's next action often waits for the answer to its last message.
    const double hideable = held_ < microbatches_ ? 0.5 : 0.9;
    own.messages = visits * messages_ -
                   (overlaps ? std::min(hideable * visits * messages_, microbatches_ * microbatch_seconds()) : 0);
    own.reductions = exposed(collectives, state_.gather_seconds + state_.reduce_seconds) +
                     shared_ / pipeline_link(0, candidate_.layout->mesh.pipeline - 1).bandwidth;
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
  double held_ = 0;   // The microbatches whose activations a stage holds at once.
  double turns_ = 0;  // The share of microbatches that each of its stages sees.
  std::vector<int> own_;
  double kernels_ = 0, conversions_ = 0, repeated_ = 0, messages_ = 0;  // Seconds a microbatch.
  // Bytes.
  double saved_ = 0, repeated_bytes_ = 0, repeated_inputs_ = 0, passing_ = 0, passing_messages_ = 0, shared_ = 0;
  StatePrice state_, largest_;
};

}  // namespace

DetailedEstimate estimate_step(const Candidate& candidate, const Cluster& rates, bool training,
                               const std::vector<double>& corrections) {
  const ScheduleOutline schedule = outline_schedule(candidate.schedule_request());
  const int devices = candidate.layout->mesh.pipeline;
  DetailedEstimate result;
  double device_bytes = 0, host_bytes = 0, all_stages = 0, slowest = 0, all_messages = 0;
  for (int device = 0; device < devices; ++device) {
    const double correction = corrections.empty() ? 0 : corrections[device];
    DeviceEstimator estimator(candidate, rates, training, device, schedule.held[device]);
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
  if (devices > 1) {
    result.estimate.idle = schedule.idle * (all_stages - slowest) / (devices - 1);
    result.estimate.messages += all_messages / candidate.cuts->copies;  // The pipeline fills and drains through them.
  }
  result.estimate.device_bytes = device_bytes;
  result.estimate.host_bytes = host_bytes;
  return result;
}

}  // namespace tessera::planner
