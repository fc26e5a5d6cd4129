#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

namespace {

void add_borders(Cases& cases, DType type) {
  using enum Borders::Move;
  for (const Borders::Move move : {take, put, Borders::Move::add}) {
    const auto add_case = [&](int64_t columns, int64_t before, int64_t after, bool middle, int64_t parts) {
      const Borders kernel{move,
                           5,
                           columns,
                           before,
                           after,
                           type,
                           present,
                           present_if(before > 0),
                           present_if(middle),
                           present_if(after > 0),
                           present_if(parts > 0),
                           parts,
                           -3};
      cases.push_back({.kernel = with_operands(kernel), .part = parts > 1 ? 1 : 0});
    };
    for (const int64_t parts : {0, 1, 2, 3}) add_case(300, 64, 37, move != Borders::Move::add && parts % 2 == 0, parts);
    add_case(9, 0, 2, false, 0);
    add_case(9, 4, 0, false, 0);
    add_case(9, 4, 5, false, 0);
    if (move != put) add_case(9, 6, 7, false, 0);
  }
}

}  // namespace

Checks<Borders> checks(const Borders&) { return {.add_cases = in_each_type<add_borders>}; }

}  // namespace tessera::check
