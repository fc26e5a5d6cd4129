#pragma once

#include <algorithm>

#include "parallel.hpp"

namespace tessera::cpu {

// One thread's vector lanes, as the team of a kernel that both back ends share.
struct LaneTeam {
  template <class Visit>
  static void each(int64_t count, Visit visit) {
    for_lanes(count, visit);
  }
  template <class Term>
  static float sum(int64_t count, Term term) {
    return sum_lanes(count, term);
  }
  template <class Term>
  static float largest(int64_t count, Term term) {
    float most = term(0);
    for (int64_t index = 1; index < count; ++index) most = std::max(most, term(index));
    return most;
  }
  static void write(float* to, float value) { *to = value; }
  static void add(double* to, double value) { *to += value; }
};

template <class Body>
void for_lines(const Body& body, int64_t lines, int64_t length) {
  for_rows(lines, length, [&](int64_t line) { body.line(LaneTeam{}, line); });
}

}  // namespace tessera::cpu
