#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "kernel_list.hpp"

namespace tessera::lowering {
namespace {

// Sections that are recomputed together.
struct SectionRun {
  std::vector<Item> forward;
  std::set<int> needed;  // Values that its later passes read.
  bool repeated = false;
  std::map<int, int> again;  // For a value of the forward pass, the one that replaces it later.

  Ref renamed(const Ref& ref) const {
    const auto found = again.find(ref.slot);
    return found == again.end() ? ref : Ref{found->second, ref.offset};
  }
};

// No later pass needs what such an item writes, so it is never among those that are repeated. The last section's
// results may be read again, as a network's outputs are.
bool only_keeps_records(const Item& item, const KernelList& list, bool in_last_section) {
  return std::ranges::all_of(operands_of(item), [&](const Operand& operand) {
    const Role role = list.values[operand.ref.slot].role;
    return !is_produced(operand) || role == Role::state || (role == Role::result && !in_last_section);
  });
}

// For each section that is recomputed, the first of its run.
std::map<int, int> find_section_runs(const KernelList& list, const ShardedGraph& sharded) {
  Recomputed wanted = sharded.plan.recomputed;
  for (const Item& item : list.items) {
    if (item.pass == Pass::forward && wanted.contains(item.section) && !is_repeatable(item, list) &&
        !only_keeps_records(item, list, item.section + 1 == std::ssize(sharded.stage_of)))
      wanted.erase(item.section);
  }
  std::map<int, int> firsts;
  for (const auto& [section, kind] : wanted) {
    if (kind == Recomputation::selective) continue;
    const bool joins = kind == Recomputation::joined && firsts.contains(section - 1) &&
                       sharded.stage_of[section - 1] == sharded.stage_of[section];
    firsts[section] = joins ? firsts[section - 1] : section;
  }
  return firsts;
}

// Those forward items on which the later passes depend, writing new values.
std::vector<Item> repeat(SectionRun& run, KernelList& list, const std::set<int>& kept) {
  std::vector<Item> items;
  for (const Item& item : std::views::reverse(run.forward)) {
    const std::vector<Operand> operands = operands_of(item);
    const auto writes_needed = [&](const Operand& operand) {
      return is_produced(operand) && run.needed.contains(operand.ref.slot) && !kept.contains(operand.ref.slot);
    };
    if (std::ranges::none_of(operands, writes_needed)) continue;
    for (const Operand& operand : operands) {
      const int value = operand.ref.slot;
      run.needed.insert(value);
      if (is_produced(operand) && !run.again.contains(value)) {
        run.again[value] = list.add_value(list.values[value]).slot;
      }
    }
    items.push_back(item);
  }
  std::ranges::reverse(items);
  return items;
}

}  // namespace

void recompute_sections(KernelList& list, const ShardedGraph& sharded) {
  const std::map<int, int> firsts = find_section_runs(list, sharded);
  if (firsts.empty()) return;
  std::set<int> kept;  // A tensor's value has its number.
  for (const Node& node : sharded.graph.nodes)
    std::copy_n(node.outputs.begin(), node.op->costly_outputs(), std::inserter(kept, kept.end()));
  std::map<int, SectionRun> runs;
  const auto run_of = [&](const Item& item) {
    return firsts.contains(item.section) ? &runs[firsts.at(item.section)] : nullptr;
  };
  for (const Item& item : list.items) {
    SectionRun* run = run_of(item);
    if (run != nullptr && item.pass == Pass::forward) run->forward.push_back(item);
    if (run == nullptr || item.pass == Pass::forward) continue;
    for (const Operand& operand : operands_of(item)) run->needed.insert(operand.ref.slot);
  }
  for (const Item& item : std::exchange(list.items, {})) {
    SectionRun* run = item.pass == Pass::forward ? nullptr : run_of(item);
    std::vector<Item> items;
    if (run != nullptr && !std::exchange(run->repeated, true)) items = repeat(*run, list, kept);
    items.push_back(item);
    for (Item& next : items) {
      if (run != nullptr) rewrite_operands(next, [&](const Operand& operand) { return run->renamed(operand.ref); });
      list.items.push_back({next.operation, item.section, item.pass, item.node});
    }
  }
}

}  // namespace tessera::lowering
