#include "run_tracker.hpp"

#include <thread>

#include "tessera/program/print.hpp"

namespace tessera {

RunTracker::RunTracker(const Program& program, Marks& marks) : program_(program), marks_(marks) {}

void RunTracker::issuing(int index) {
  issuing_ = index;
  heartbeat();
  catch_up();
}

void RunTracker::issued(int index) {
  const auto& [stream, operation] = program_.instructions[index];
  if (!std::holds_alternative<Collective>(operation) && !std::holds_alternative<Exchange>(operation)) return;
  wait_until_at_most(marks_needed - 1);
  marks_.place(next_mark_, stream);
  unfinished_.push_back({index, next_mark_});
  next_mark_ = (next_mark_ + 1) % marks_needed;
}

void RunTracker::drain() {
  issuing_ = none;
  wait_until_at_most(0);
}

void RunTracker::catch_up() {
  while (!unfinished_.empty() && marks_.passed(unfinished_.front().mark)) {
    unfinished_.pop_front();
    heartbeat();
  }
  oldest_unfinished_ = unfinished_.empty() ? none : unfinished_.front().instruction;
}

void RunTracker::wait_until_at_most(size_t unfinished) {
  while (unfinished_.size() > unfinished) {
    catch_up();
    if (unfinished_.size() > unfinished) std::this_thread::yield();
  }
}

std::string RunTracker::describe_place() const {
  const int issuing = issuing_, oldest = oldest_unfinished_;
  const std::string host =
      issuing == none ? "after the last instruction" : "in " + instruction_place(program_, issuing);
  return oldest == none ? host : fmt::format("{}, with {} unfinished", host, instruction_place(program_, oldest));
}

}  // namespace tessera
