#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "tessera/sharding/mesh.hpp"

namespace tessera::planner {

// Less is simpler, and an earlier field outweighs all later ones.
struct Simplicity {
  int axes = 0;  // With several ranks.
  bool offloads = false;
  int schedule = 0, virtual_stages = 1;
  bool splits_layers = false;
  bool oversized = false;  // Its microbatch is larger than is useful.

  auto operator<=>(const Simplicity&) const = default;
};

// Of a simulated plan. For work that is not yet done, no plan that comes of it does better in any field.
struct Merit {
  double seconds = 0;
  Simplicity simplicity;
  double handicap = 1;
  Mesh::Sizes mesh{};
};

// The work that a search has left, and the plans that it has simulated. Work is passed over only while its bound shows
// that it cannot change the choice.
class Agenda {
 public:
  enum Kind : uint8_t { listing, solving, cutting, trial, kind_count };

  // `expected` orders the work, and need not be a bound.
  void add(Kind kind, const Merit& bound, double expected, std::function<void()> work);
  // Does the most promising work of the kinds that are allowed. Returns its kind, or nothing if none can matter.
  std::optional<Kind> advance(const std::array<bool, kind_count>& allowed);
  // Follows the most promising work through what it adds, to a plan or a dead end.
  void dive();
  // Does work of this kind even though it cannot matter. False if there is none.
  bool advance_anyway(Kind kind);
  // While it has a mesh, work on all others waits.
  void focus(std::optional<Mesh::Sizes> mesh);
  bool is_focused() const { return focus_.has_value(); }
  bool may_matter(const Merit& bound) const;
  bool has_work(Kind kind);
  // Of the next work of this kind; infinite if there is none.
  double expected(Kind kind);

  // Returns its number.
  int enter(const Merit& merit);
  void withdraw(int number);
  std::optional<int> choice() const { return choice_; }
  const Merit& merit(int number) const { return merits_[number]; }

 private:
  struct Work {
    double expected;
    int64_t order;
    Merit bound;
    std::function<void()> run;

    bool operator<(const Work& other) const {
      return std::pair(expected, order) > std::pair(other.expected, other.order);
    }
  };

  void choose();
  void reopen();
  void run_next(Kind kind);

  std::array<std::vector<Work>, kind_count> heaps_, passed_over_;
  int64_t added_ = 0;
  std::vector<Merit> merits_;
  std::optional<int> choice_;
  std::optional<Mesh::Sizes> focus_;
  double slowest_allowed_ = 0;
};

}  // namespace tessera::planner
