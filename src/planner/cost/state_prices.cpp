#include "state_prices.hpp"

#include <algorithm>

#include "tessera/machine/kernel_time.hpp"

namespace tessera::planner {
namespace {

// Small enough for any cache, so that no real chunk takes less time for each element.
constexpr int64_t unit_elements = 256;

double real(int64_t count) { return static_cast<double>(count); }

}  // namespace

void Traffic::add(const Traffic& other, double times) {
  for (const auto resource : resources) this->*resource += times * other.*resource;
}

StateCost StateCost::towards(const StateCost& other, double share) const {
  StateCost mixed;
  for (const auto part :
       {&StateCost::persistent, &StateCost::gradients, &StateCost::sums, &StateCost::reserved, &StateCost::copies,
        &StateCost::host, &StateCost::whole, &StateCost::staying, &StateCost::offloaded, &StateCost::moving,
        &StateCost::squares, &StateCost::device_update, &StateCost::host_update, &StateCost::delivery})
    mixed.*part = this->*part + share * (other.*part - this->*part);
  for (const auto part : {&StateCost::once, &StateCost::each_microbatch, &StateCost::copying}) {
    (mixed.*part).add(this->*part, 1 - share);
    (mixed.*part).add(other.*part, share);
  }
  for (const auto resource : resources)
    mixed.dearest_byte.*resource = std::max(dearest_byte.*resource, other.dearest_byte.*resource);
  return mixed;
}

Traffic StatePrices::Linear::of(const StateAmount& amount) const {
  Traffic sum;
  sum.add(chunk, amount.chunks);
  sum.add(element, amount.elements);
  return sum;
}

StatePrices::StatePrices(const PricedModel& model, const Mesh& mesh, const MeshLinks& links, const Optimizer* optimizer,
                         int64_t chunk_bytes)
    : model_(model), links_(links), own_(model.parameters_read.size()), seconds_(own_.size()) {
  std::vector<std::vector<int>> readers(model.parameters.size());
  for (int section = 0; section < model.sections(); ++section) {
    for (const int parameter : model.parameters_read[model.short_section(section)])
      readers[parameter].push_back(section);
  }
  std::vector<double> bytes(own_.size());
  for (size_t parameter = 0; parameter < readers.size(); ++parameter) {
    const ParameterShard& shard = model.parameters[parameter];
    const size_t kind = kind_of(shard.kind, mesh, optimizer);
    const double elements = real(shard.elements), weights = elements * real(size_of(shard.kind.compute));
    const StateAmount amount = {elements, std::min(weights / real(chunk_bytes), 1.0), elements};
    kinds_[kind].matrix_elements += elements;
    const MatrixRule* rule = optimizer != nullptr ? optimizer->matrix_rule(shard.kind.group) : nullptr;
    double each = 0;  // Experts' matrices are many, and alike.
    for (size_t piece = 0; rule != nullptr && piece < shard.pieces.size(); ++piece) {
      if (piece == 0 || shard.pieces[piece] != shard.pieces[piece - 1]) {
        each = 0;
        for (const Kernel& kernel : rule->transform(shard.pieces[piece], shard.kind.compute, {}).kernels)
          each += kernel_seconds(kernel, links.rates().device);
      }
      kinds_[kind].matrix_seconds += each;
    }
    const SectionSeconds seconds = seconds_of(kind, amount);
    const int section = model.short_section(readers[parameter].front());
    if (section != model.short_section(readers[parameter].back())) {
      tied_.push_back({kind, amount, readers[parameter], seconds});
      continue;
    }
    own_[section].resize(kinds_.size());
    StateAmount& sum = own_[section][kind];
    sum = {sum.elements + elements, sum.chunks + amount.chunks, sum.elements + elements};
    SectionSeconds& all = seconds_[section];
    all = {all.gather + seconds.gather, all.reduce + seconds.reduce, all.zero + seconds.zero};
    bytes[section] += weights + gradient_shard_bytes(kind, amount) * kinds_[kind].kind.ranks;
  }
  std::erase(bytes, 0);
  std::ranges::sort(bytes);
  usual_bytes_ = bytes.empty() ? 0 : bytes[(bytes.size() - 1) / 2];
}

size_t StatePrices::kind_of(ChunkKind kind, const Mesh& mesh, const Optimizer* optimizer) {
  kind.ranks = mesh.size(kind.replicas);
  if (const auto known = std::ranges::find(kinds_, kind, &Kind::kind); known != kinds_.end())
    return known - kinds_.begin();
  const int64_t elements = unit_elements * kind.ranks;
  Kind& own = kinds_.emplace_back(kind, lowering::bytes_of({kind, elements}, optimizer));
  const auto transfer = [&](CollectiveKind collective, int64_t bytes) {
    const TransferCost none = links_.along(kind.replicas, collective, 0);
    const TransferCost all = links_.along(kind.replicas, collective, bytes);
    const double reduces = is_reduction(collective) ? 1 : 0, moving = all.seconds - none.seconds;
    Linear time{{none.seconds, reduces * none.seconds}};
    time.element.add({moving, reduces * moving, all.within_node, all.between_nodes}, 1 / real(elements));
    return time;
  };
  own.gather = transfer(CollectiveKind::all_gather, own.unit.weights);
  if (own.unit.gradient == 0) return kinds_.size() - 1;
  own.reduce = transfer(CollectiveKind::reduce_scatter, own.unit.gradient);

  const auto work = [&](const std::vector<Kernel>& kernels, const Processor& processor, int64_t whole_elements) {
    Linear time;
    for (const Kernel& kernel : kernels) {
      time.chunk.kernels += processor.launch_seconds;
      time.element.kernels += (kernel_seconds(kernel, processor) - processor.launch_seconds) / real(whole_elements);
    }
    return time;
  };
  const Cluster& rates = links_.rates();
  const Ref any = {.slot = 0};
  const Update unit{kind.group,
                    unit_elements,
                    any,
                    any,
                    any,
                    any,
                    std::vector(optimizer->slots(kind.group).size(), any),
                    own.unit.weights_are_master ? Ref{} : any,
                    any,
                    kind.compute};
  std::vector<Kernel> update = optimizer->kernels(unit);
  if (const MatrixRule* rule = optimizer->matrix_rule(kind.group)) update.push_back(rule->direction(unit));
  own.zero = work({kernels::Zero{.bytes = own.unit.gradient / kind.ranks, .out = any}}, rates.device, unit_elements);
  own.squares = work({kernels::Sum{.count = unit_elements, .squares = true, .in = any}}, rates.device, elements);
  own.device_update = work(update, rates.device, elements);
  own.host_update = work(update, rates.host, elements);
  return kinds_.size() - 1;
}

// Frozen weights that stay whole are gathered before the first step.
StatePrices::SectionSeconds StatePrices::seconds_of(size_t kind, const StateAmount& amount) const {
  const Kind& own = kinds_[kind];
  if (own.unit.gradient == 0) return {};
  return {own.gather.of(amount).collectives, own.reduce.of(amount).collectives, own.zero.of(amount).kernels};
}

double StatePrices::gradient_shard_bytes(size_t kind, const StateAmount& amount) const {
  const Kind& own = kinds_[kind];
  return amount.elements * real(own.unit.gradient) / real(unit_elements * own.kind.ranks) / own.kind.ranks;
}

StateAmounts StatePrices::amounts(std::span<const Range> stages) const {
  StateAmounts sums(kinds_.size());
  const auto add_to = [&](size_t kind, const StateAmount& amount) {
    StateAmount& sum = sums[kind];
    sum = {sum.elements + amount.elements, sum.chunks + amount.chunks, std::max(sum.largest, amount.largest)};
  };
  for (const Range& stage : stages) {
    for (auto section = static_cast<int>(stage.begin); section < stage.end; ++section) {
      const StateAmounts& own = own_[model_.short_section(section)];
      for (size_t kind = 0; kind < own.size(); ++kind) add_to(kind, own[kind]);
    }
    // Stages share no chunk.
    for (StateAmount& sum : sums) sum.chunks = std::ceil(sum.chunks - 1e-6);
  }
  const auto is_here = [&](int section) {
    return std::ranges::any_of(stages,
                               [&](const Range& stage) { return stage.begin <= section && section < stage.end; });
  };
  for (const Tied& parameter : tied_) {
    if (std::ranges::any_of(parameter.readers, is_here)) add_to(parameter.kind, parameter.amount);
  }
  for (StateAmount& sum : sums) sum.chunks = std::ceil(sum.chunks - 1e-6);
  return sums;
}

StateCost StatePrices::cost(const StateAmounts& amounts, int stages, const PlacementMix& mix,
                            const PlacementOptions& options) const {
  StateCost sum;
  for (size_t kind = 0; kind < amounts.size(); ++kind) {
    const StateAmount& all = amounts[kind];
    if (all.elements == 0) continue;
    for (const auto& [share, placement] : mix)
      add(sum, kinds_[kind], {share * all.elements, share * all.chunks, all.largest}, stages, placement, options);
  }
  return sum;
}

void StatePrices::add(StateCost& cost, const Kind& kind, const StateAmount& amount, int stages,
                      ChunkPlacement placement, const PlacementOptions& options) const {
  placement = settled(placement, kind.unit, options);
  const ChunkFootprint unit = footprint(kind.unit, placement);
  const double ranks = kind.kind.ranks, units = amount.elements / real(unit_elements) / ranks;
  const double host_rate = links_.rates().host_link.bandwidth;
  const double weight_shard = units * real(kind.unit.weights) / ranks,
               gradient_shard = units * real(kind.unit.gradient) / ranks;
  const bool trained = kind.unit.gradient > 0, offloaded = trained && placement.optimizer == Pool::host;
  const bool gathered = placement.weights == WeightPlacement::gathered;
  const bool on_host = placement.weights == WeightPlacement::host_shard;
  cost.persistent += units * real(unit.lasting - unit.gradient_sum);
  cost.sums += units * real(unit.gradient_sum);
  cost.reserved += units * real(unit.lasting + (reserves_gradient(placement, options) ? unit.gradient : 0));
  cost.host += units * real(unit.host);
  cost.whole += units * real(kind.unit.weights + kind.unit.gradient);
  cost.staying += units * real((gathered ? kind.unit.weights : 0) +
                               (reserves_gradient(placement, options) ? kind.unit.gradient : 0));
  cost.offloaded += offloaded ? gradient_shard : 0;
  cost.moving += offloaded || !gathered ? weight_shard : 0;

  const auto moves = [&](const Traffic& traffic, int64_t unit_bytes, KeepFor keep, double times) {
    if (keep == KeepFor::while_room && unit_bytes > 0) {
      cost.copies += units * real(unit_bytes);
      cost.copying.add(traffic);
      for (const auto resource : resources)
        cost.dearest_byte.*resource =
            std::max(cost.dearest_byte.*resource, traffic.*resource / units / real(unit_bytes));
    } else if (keep == KeepFor::microbatch || keep == KeepFor::action) {
      cost.each_microbatch.add(traffic, times);
    }
  };
  const auto with_copy = [&](Traffic traffic, double to_device, double to_host) {
    traffic.to_device += to_device / host_rate;
    traffic.to_host += to_host / host_rate;
    return traffic;
  };
  const double fetched = on_host ? weight_shard : 0;
  if (trained || !gathered) cost.once.add(with_copy(kind.gather.of(amount), fetched, 0));
  // Two sections at each end of a stage may stay from one pass to the next, as they would be prefetched at once.
  const double leaving = std::max(1 - 4 * stages * amount.largest / amount.elements, 0.0);
  if (!gathered) {
    moves(with_copy(kind.gather.of(amount), fetched, 0), unit.weights, placement.keep_weights,
          leaving * (cost.sums + cost.offloaded > 0 ? 2 : 1));
  }
  if (!trained) return;

  const double copied = offloaded ? gradient_shard : 0;
  cost.once.add(with_copy(kind.reduce.of(amount), 0, copied));
  cost.once.add(kind.zero.of(amount));
  Traffic again = with_copy(kind.reduce.of(amount), copied, copied);
  if (ranks > 1) again.add(kind.zero.of(amount));
  moves(again, unit.gradient, placement.keep_gradient, 1);
  cost.gradients += units * real(placement.keep_gradient == KeepFor::step ? kind.unit.gradient : unit.gradient_sum);
  // Each rank takes whole chunks, and those of one section differ in their layouts.
  const double matrices = kind.matrix_seconds / kind.matrix_elements *
                          std::max(amount.elements / ranks, std::min(amount.largest, amount.elements));
  (offloaded ? cost.host_update : cost.device_update) += matrices;
  if (offloaded) {
    cost.host_update += kind.host_update.of(amount).kernels;
    cost.delivery += on_host ? 0 : weight_shard / host_rate;
  } else {
    cost.squares += kind.squares.of(amount).kernels;
    cost.device_update += kind.device_update.of(amount).kernels;
  }
}

}  // namespace tessera::planner
