#include "agenda.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "../tuning.hpp"

namespace tessera::planner {
namespace {

// The longest that a simpler plan may take, and still be preferred to this one.
double margin_of(const Merit& merit) {
  return merit.seconds * tuning::simplicity_margin / (merit.simplicity.schedule > 0 ? tuning::gain_of_untried_cuts : 1);
}

}  // namespace

void Agenda::add(Kind kind, const Merit& bound, double expected, std::function<void()> work) {
  const Simplicity& own = bound.simplicity;
  const int complexity = own.axes + (own.schedule > 1 ? 1 : 0) + (own.offloads ? 1 : 0) + (own.oversized ? 4 : 0);
  std::vector<Work>& heap = heaps_.at(kind);
  heap.push_back({expected * bound.handicap * std::pow(tuning::delay_of_complexity, complexity), added_++, bound,
                  std::move(work)});
  std::push_heap(heap.begin(), heap.end());
}

bool Agenda::may_matter(const Merit& bound) const {
  if (focus_ && bound.mesh != *focus_) return false;
  if (!choice_) return true;
  const Merit& chosen = merits_[*choice_];
  if (margin_of(bound) < chosen.seconds) return true;
  if (bound.simplicity != chosen.simplicity)
    return bound.simplicity < chosen.simplicity && bound.seconds <= slowest_allowed_;
  return bound.seconds * bound.handicap * tuning::least_gain < chosen.seconds * chosen.handicap;
}

bool Agenda::has_work(Kind kind) {
  std::vector<Work>& heap = heaps_.at(kind);
  for (; !heap.empty() && !may_matter(heap.front().bound); heap.pop_back()) {
    std::pop_heap(heap.begin(), heap.end());
    passed_over_.at(kind).push_back(std::move(heap.back()));
  }
  return !heap.empty();
}

double Agenda::expected(Kind kind) { return has_work(kind) ? heaps_.at(kind).front().expected : INFINITY; }

void Agenda::run_next(Kind kind) {
  std::vector<Work>& heap = heaps_.at(kind);
  std::pop_heap(heap.begin(), heap.end());
  const std::function<void()> run = std::move(heap.back().run);
  heap.pop_back();
  run();
}

std::optional<Agenda::Kind> Agenda::advance(const std::array<bool, kind_count>& allowed) {
  std::optional<Kind> next;
  for (const Kind kind : {listing, solving, cutting, trial}) {
    if (allowed.at(kind) && has_work(kind) && (!next || heaps_.at(*next).front() < heaps_.at(kind).front()))
      next = kind;
  }
  if (next) run_next(*next);
  return next;
}

void Agenda::dive() {
  const size_t known = merits_.size();
  for (int64_t since = 0; merits_.size() == known;) {
    std::vector<Work>* best_heap = nullptr;
    Work* best = nullptr;
    for (const Kind kind : {listing, trial}) {
      for (Work& work : heaps_.at(kind)) {
        if (work.order >= since && (best == nullptr || *best < work) && may_matter(work.bound))
          best = &work, best_heap = &heaps_.at(kind);
      }
    }
    if (best == nullptr) return;
    std::swap(*best, best_heap->back());
    const std::function<void()> run = std::move(best_heap->back().run);
    best_heap->pop_back();
    std::make_heap(best_heap->begin(), best_heap->end());
    since = added_;
    run();
  }
}

bool Agenda::advance_anyway(Kind kind) {
  reopen();
  if (heaps_.at(kind).empty()) return false;
  run_next(kind);
  return true;
}

void Agenda::focus(std::optional<Mesh::Sizes> mesh) {
  focus_ = mesh;
  reopen();
}

void Agenda::reopen() {
  for (size_t kind = 0; kind < kind_count; ++kind) {
    std::vector<Work>& heap = heaps_.at(kind);
    for (Work& work : std::exchange(passed_over_.at(kind), {})) {
      heap.push_back(std::move(work));
      std::push_heap(heap.begin(), heap.end());
    }
  }
}

int Agenda::enter(const Merit& merit) {
  merits_.push_back(merit);
  choose();
  return static_cast<int>(merits_.size()) - 1;
}

void Agenda::withdraw(int number) {
  merits_[number].seconds = INFINITY;
  choose();
}

void Agenda::choose() {
  slowest_allowed_ = margin_of(std::ranges::min(merits_, {}, margin_of));
  const auto best = std::ranges::min_element(merits_, {}, [&](const Merit& merit) {
    return std::tuple(merit.seconds > slowest_allowed_, merit.simplicity, merit.seconds * merit.handicap);
  });
  const std::optional<int> choice =
      std::isinf(slowest_allowed_) ? std::nullopt : std::optional<int>(best - merits_.begin());
  if (std::exchange(choice_, choice) != choice) reopen();
}

}  // namespace tessera::planner
