#include <algorithm>
#include <utility>

#include "kernel_list.hpp"

namespace tessera::lowering {
namespace {

class Remaker {
 public:
  Remaker(KernelList& list, const ShardedGraph& sharded)
      : list_(list),
        items_(list.items),
        sharded_(sharded),
        facts_(list.values.size()),
        places_(items_.size(), nowhere) {}

  void run() {
    survey();
    for (int index = 0; index < forward_; ++index) judge(index);
    for (int index = forward_; index-- > 0;) place(index);
    if (std::ranges::count(places_, nowhere) < std::ssize(places_)) rewrite();
  }

 private:
  static constexpr int nowhere = INT32_MAX;
  // A norm, an activation and a pooling, say. Without a limit, a chain of residual sums would be remade from its start.
  static constexpr int most_kernels_in_a_row = 3;

  struct Facts {
    int writes = 0;        // By the forward pass.
    int needed = nowhere;  // The first item of a later pass that reads it, or before which it is read.
    bool crosses = false;  // Another stage reads it.
    bool remade = false;
    int kernels = 0;  // In a row, that remaking it takes.
    int stage = 0;
    int again = -1;
  };

  void survey() {
    for (int index = 0; index < std::ssize(items_); ++index) {
      const Item& item = items_[index];
      if (item.pass == Pass::forward) forward_ = index + 1;
      if (item.pass != Pass::weight_gradient) before_weight_gradients_ = index + 1;
      for (const Operand& operand : operands_of(item)) {
        Facts& value = facts_[operand.ref.slot];
        if (item.pass != Pass::forward) {
          value.needed = std::min(value.needed, index);
        } else if (is_produced(operand)) {
          ++value.writes;
          value.stage = sharded_.stage_of[item.section];
        }
        value.crosses = value.crosses || sharded_.stage_of[item.section] != value.stage;
      }
    }
  }

  // Its largest output. A norm's statistics, for one, are small and stay.
  int result_of(const Item& item) const {
    int result = -1;
    for (const Operand& operand : operands_of(item)) {
      const int value = operand.ref.slot;
      if (is_produced(operand) && (result < 0 || list_.values[value].bytes > list_.values[result].bytes))
        result = value;
    }
    return result;
  }

  static bool is_cheap(const Item& item) {
    using enum kernels::Category;
    const Kernel* kernel = item.kernel();
    return kernel != nullptr && work_of(*kernel).matmul_operations == 0 && category_of(*kernel) != loss &&
           category_of(*kernel) != embedding;
  }

  bool is_selective(const Item& item) const {
    const auto found = sharded_.plan.recomputed.find(item.section);
    return found != sharded_.plan.recomputed.end() && found->second == Recomputation::selective;
  }

  // A gathered value is remade from its shard. Any other is remade only from what is at hand anyway.
  void judge(int index) {
    const Item& item = items_[index];
    const bool selective = is_selective(item);
    const int result = result_of(item);
    if (result < 0 || facts_[result].crosses) return;
    const Gathered gathered = list_.values[result].gathered;
    const bool regathers = gathered == Gathered::along_sequence || (selective && gathered == Gathered::otherwise);
    if (!(regathers || (selective && is_cheap(item))) || !is_repeatable(item, list_)) return;
    int kernels = 0;
    for (const Operand& operand : operands_of(item)) {
      const Facts& value = facts_[operand.ref.slot];
      if (is_produced(operand)) {
        if (value.writes > 1) return;
      } else if (value.remade) {
        kernels = std::max(kernels, value.kernels);
      } else if (!regathers && value.needed == nowhere && list_.values[operand.ref.slot].role == Role::activation) {
        return;
      }
    }
    facts_[result].kernels = kernels + (regathers ? 0 : 1);
    facts_[result].remade = facts_[result].kernels <= most_kernels_in_a_row;
  }

  int start_of_node(int index) const {
    while (index > forward_ && items_[index - 1].node == items_[index].node &&
           items_[index - 1].pass == items_[index].pass)
      --index;
    return index;
  }

  // Gathers start early enough to overlap a product. Other kernels run with the input gradient, since their own inputs
  // do not last until a deferred weight gradient.
  int place_for(const Item& item, int needed) const {
    const bool deferred = needed >= before_weight_gradients_;
    if (item.kernel() == nullptr) {
      const int start = start_of_node(needed);
      const bool follows = start > before_weight_gradients_ && items_[start - 1].section == items_[start].section;
      return follows ? start_of_node(start - 1) : start;
    }
    if (list_.values[result_of(item)].gathered != Gathered::no) return needed;
    if (!deferred) return start_of_node(needed);
    const auto first = items_.begin() + forward_, end = items_.begin() + before_weight_gradients_;
    const auto found = std::ranges::lower_bound(first, end, items_[needed].node, std::greater(), &Item::node);
    const bool in_stage = found != end && sharded_.stage_of[found->section] == sharded_.stage_of[item.section];
    return in_stage ? static_cast<int>(found - items_.begin()) : needed;
  }

  void place(int index) {
    const Item& item = items_[index];
    const int result = result_of(item);
    if (result < 0 || !facts_[result].remade || facts_[result].needed == nowhere) return;
    places_[index] = place_for(item, facts_[result].needed);
    for (const Operand& operand : operands_of(item)) {
      int& needed = facts_[operand.ref.slot].needed;
      if (!is_produced(operand)) needed = std::min(needed, places_[index]);
    }
  }

  Ref renamed(const Ref& ref) const {
    return facts_[ref.slot].again < 0 ? ref : Ref{facts_[ref.slot].again, ref.offset};
  }

  void rewrite() {
    std::multimap<int, int> waiting;
    for (int index = 0; index < forward_; ++index) {
      if (places_[index] != nowhere) waiting.emplace(places_[index], index);
    }
    std::vector<Item> all(items_.begin(), items_.begin() + forward_);
    for (int index = forward_; index < std::ssize(items_); ++index) {
      const Item& item = items_[index];
      for (auto next = waiting.begin(); next != waiting.end() && next->first == index; next = waiting.erase(next)) {
        const Item& original = items_[next->second];
        const int result = result_of(original);
        all.push_back({original.operation, item.section, item.pass, item.node});
        rewrite_operands(all.back(), [&](const Operand& operand) {
          if (!is_produced(operand)) return renamed(operand.ref);
          const int fresh = list_.add_value(list_.values[operand.ref.slot]).slot;
          if (operand.ref.slot == result) facts_[result].again = fresh;
          return Ref{fresh, operand.ref.offset};
        });
      }
      rewrite_operands(all.emplace_back(item), [&](const Operand& operand) { return renamed(operand.ref); });
    }
    items_ = std::move(all);
  }

  KernelList& list_;
  std::vector<Item>& items_;
  const ShardedGraph& sharded_;
  std::vector<Facts> facts_;                       // By value.
  std::vector<int> places_;                        // By forward item: the later one before which it runs again.
  int forward_ = 0, before_weight_gradients_ = 0;  // Counts of items.
};

}  // namespace

void remake_values(KernelList& list, const ShardedGraph& sharded) {
  const auto is_gathered = [](const Value& value) { return value.gathered == Gathered::along_sequence; };
  if (!sharded.plan.recomputed.empty() || std::ranges::any_of(list.values, is_gathered)) Remaker(list, sharded).run();
}

}  // namespace tessera::lowering
