#include "kernel_list.hpp"

#include <algorithm>

#include "tessera/core/overloaded.hpp"

namespace tessera::lowering {

std::vector<Operand> operands_of(const Item& item) {
  return std::visit(Overloaded{[](const Kernel& kernel) { return tessera::operands_of(kernel); },
                               [](const Communication& both) -> std::vector<Operand> {
                                 return {{"in", both.collective.in, Access::read, both.in_bytes},
                                         {"out", both.collective.out, Access::write, both.out_bytes}};
                               },
                               [](const Transfer& transfer) -> std::vector<Operand> {
                                 return {{"from", transfer.from, Access::read, transfer.bytes},
                                         {"to", transfer.to, Access::write, transfer.bytes}};
                               }},
                    item.operation);
}

void rewrite_operands(Item& item, const std::function<Ref(const Operand&)>& replacement) {
  const auto rewrite = [&](Ref& in, Ref& out) {
    const std::vector<Operand> operands = operands_of(item);
    in = replacement(operands[0]);
    out = replacement(operands[1]);
  };
  std::visit(Overloaded{[&](Kernel& kernel) { tessera::rewrite_operands(kernel, replacement); },
                        [&](Communication& both) { rewrite(both.collective.in, both.collective.out); },
                        [&](Transfer& transfer) { rewrite(transfer.from, transfer.to); }},
             item.operation);
}

bool is_repeatable(const Item& item, const KernelList& list) {
  return std::ranges::all_of(operands_of(item), [&](const Operand& operand) {
    return !is_produced(operand) || list.values[operand.ref.slot].role == Role::activation;
  });
}

std::vector<Uses> uses_of(const KernelList& list) {
  std::vector<Uses> uses(list.values.size());
  for (int index = 0; index < std::ssize(list.items); ++index) {
    for (const Operand& operand : operands_of(list.items[index])) {
      Uses& use = uses[operand.ref.slot];
      if (use.count++ == 0) use.first = index;
      use.last = index;
    }
  }
  return uses;
}

}  // namespace tessera::lowering
