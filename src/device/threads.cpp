#include "threads.hpp"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>

#include "back_ends.hpp"
#include "host_limits.hpp"
#include "tessera/core/log.hpp"

namespace tessera {
namespace {

// Room for 8,192 processors, the most that Linux supports.
struct Affinity {
  cpu_set_t sets[8] = {};

  static Affinity current() {
    Affinity mask;
    sched_getaffinity(0, sizeof mask.sets, mask.sets);
    return mask;
  }
  void apply() const { sched_setaffinity(0, sizeof sets, sets); }
  std::vector<int> processors() const {
    std::vector<int> numbers;
    for (int number = 0; number < 8 * CPU_SETSIZE; ++number) {
      if (CPU_ISSET_S(number, sizeof sets, sets)) numbers.push_back(number);
    }
    return numbers;
  }
};

std::vector<int> bound_processors() {
  // With OMP_PROC_BIND or OMP_PLACES, OpenMP has already narrowed this thread to the first of its places.
  std::vector<int> numbers;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const size_t known = numbers.size();
    numbers.resize(known + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, numbers.data() + known);
  }
  return numbers.empty() ? Affinity::current().processors() : numbers;
}

// Linux cuts a request for every processor down to those of the job's control group.
std::vector<int> permitted_processors() {
  const Affinity bound = Affinity::current();
  Affinity all;
  for (int number = 0; number < 8 * CPU_SETSIZE; ++number) CPU_SET_S(number, sizeof all.sets, all.sets);
  all.apply();
  all = Affinity::current();
  bound.apply();
  return all.processors();
}

// A core goes by the number of its first processor.
std::set<int> cores_of(const std::vector<int>& processors) {
  std::set<int> cores;
  for (int processor : processors) {
    std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", processor)) >> processor;
    cores.insert(processor);
  }
  return cores;
}

NodeCores survey_cores(const Job& node) {
  std::string own;
  for (const int core : cores_of(bound_processors())) own += fmt::format("{} ", core);
  NodeCores survey;
  std::set<int> in_use;
  for (const std::string& text : node.gather_all(own)) {
    std::istringstream numbers(text);
    const auto& cores = survey.bindings.emplace_back(std::istream_iterator<int>(numbers), std::istream_iterator<int>());
    in_use.insert(cores.begin(), cores.end());
  }
  const std::vector<int> permitted = permitted_processors();
  int64_t cores = std::ssize(cores_of(permitted));
  // Not every site confines a job to the processors that Slurm gave it.
  if (const char* given = std::getenv("SLURM_CPUS_ON_NODE")) {
    const int64_t processors = std::strtol(given, nullptr, 10);
    cores = std::min(cores, cores * processors / std::max<int64_t>(std::ssize(permitted), 1));
  }
  survey.allocated = static_cast<int>(std::min<int64_t>(std::max(cores, std::ssize(in_use)), processor_quota()));
  return survey;
}

// The smallest share that a rank has, when each core is divided among the ranks that may run on it.
int smallest_share(const std::vector<std::set<int>>& bindings) {
  std::map<int, int> users;
  for (const std::set<int>& cores : bindings) {
    for (const int core : cores) ++users[core];
  }
  auto smallest = static_cast<double>(users.size());
  for (const std::set<int>& cores : bindings) {
    double own = 0;
    for (const int core : cores) own += 1.0 / users[core];
    smallest = std::min(smallest, own);
  }
  return static_cast<int>(smallest + 1e-9);
}

}  // namespace

ThreadChoice decide_threads(std::optional<int> requested, const NodeCores& node) {
  const int unbound = std::max(node.allocated / static_cast<int>(node.bindings.size()), 1);
  const int own = std::clamp(smallest_share(node.bindings), 1, unbound);
  const int threads = requested.value_or(own);
  const char* plural = own == 1 ? "" : "s";
  if (own < std::min(requested.value_or(unbound), unbound)) {
    return {threads,
            fmt::format("the launcher has bound a rank to {} core{}, but each could use {}. Start the job with "
                        "mpirun --bind-to none, mpirun --map-by slot:PE={} or srun --cpus-per-task={}",
                        own, plural, unbound, unbound, unbound)};
  }
  if (threads > own) {
    return {threads, fmt::format("run.threads = {}, but a rank has {} core{} to itself. run.threads = auto is usually "
                                 "faster",
                                 threads, own, plural)};
  }
  return {threads};
}

std::set<int> binding_near(const std::set<int>& may, const std::set<int>& near, int threads, int neighbours) {
  std::set<int> both;
  std::ranges::set_intersection(may, near, std::inserter(both, both.end()));
  return 2 * std::ssize(both) >= int64_t{threads} * neighbours ? both : std::set<int>();
}

bool bind_near(const std::set<int>& near, int threads, const Job& node) {
  const std::string first = near.empty() ? "" : std::to_string(*near.begin());
  const auto neighbours = static_cast<int>(std::ranges::count(node.gather_all(first), first));
  const std::vector<int> bound = bound_processors();
  const std::set<int> may(bound.begin(), bound.end()), chosen = binding_near(may, near, threads, neighbours);
  Affinity mask;
  for (const int number : chosen) CPU_SET_S(number, sizeof mask.sets, mask.sets);
  if (!chosen.empty() && omp_get_num_places() == 0) mask.apply();  // Otherwise the user has placed the threads.
  return near.empty() || std::ranges::any_of(near, [&](int number) { return may.contains(number); });
}

void warn_for_any(const Job& job, const std::string& own) {
  const std::vector<std::string> all = job.gather_all(own);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first != all.end()) warn(*first);
}

int choose_threads(std::optional<int> requested, const Job& job) {
  const ThreadChoice own = decide_threads(requested, survey_cores(job.node()));
  int threads = own.threads;
  for (const std::string& text : job.gather_all(std::to_string(own.threads))) {
    threads = std::min(threads, std::stoi(text));
  }
  warn_for_any(job, own.warning);
  omp_set_dynamic(0);
  omp_set_num_threads(threads);
  return threads;
}

}  // namespace tessera
