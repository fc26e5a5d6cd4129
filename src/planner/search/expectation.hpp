#pragma once

#include <map>
#include <string>
#include <tuple>

#include "candidate.hpp"

// Guesses at what a trial will give. They order the search, and never discard anything.
namespace tessera::planner {

double expected_seconds(const Candidate& candidate);

// Like candidates miss what was expected of them by like factors.
class Shortfalls {
 public:
  void record(const Candidate& simulated);
  double of(const Candidate& candidate) const;

 private:
  std::map<std::tuple<Mesh::Sizes, std::string, std::string, bool, double, int, bool>, double> close_;
  std::map<std::tuple<bool, bool, bool, bool>, double> broad_;
};

}  // namespace tessera::planner
