#include "tessera/selftest/selftest.hpp"

#include <algorithm>
#include <map>
#include <sstream>

#include "tessera/core/log.hpp"
#include "tessera/selftest/communication_check.hpp"

namespace tessera {
namespace {

template <class Case>
std::vector<Case> selected(std::vector<Case> cases, const std::string& only) {
  std::erase_if(cases, [&](const Case& test) { return test.name().find(only) == std::string::npos; });
  return cases;
}

[[noreturn]] void refuse_selection(const std::string& only) {
  throw SharedError(ExitStatus::bad_input,
                    fmt::format("--only: no case's name contains '{}'. Try a kernel's name, such as matmul", only));
}

std::vector<CheckResult> gather(const Job& job, const CheckResult& own) {
  std::vector<CheckResult> results;
  for (const std::string& text :
       job.gather_all(fmt::format("{} {} {}", static_cast<int>(own.verdict), own.error, own.message))) {
    std::istringstream fields(text);
    int verdict = 0;
    CheckResult& result = results.emplace_back();
    std::getline(fields >> verdict >> result.error >> std::ws, result.message, '\0');
    result.verdict = static_cast<Verdict>(verdict);
  }
  const std::vector<std::string> choices = job.gather_all(own.choice);
  for (int rank = 0; rank < job.size(); ++rank) results[rank].choice = choices[rank];
  return results;
}

class Table {
 public:
  // A failure is named at once, in case a later one takes the process down.
  void add(std::string_view family, const std::string& name, int64_t rank, const CheckResult& result) {
    if (result.verdict == Verdict::failed) note(fmt::format("FAILED {} (rank {}): {}", name, rank, result.message));
    if (result.verdict == Verdict::skipped) ++skip_reasons_[result.message];
    if (!result.choice.empty()) ++choices_[result.choice];
    for (Row* row : {&rows_[std::string(family)], &total_}) {
      ++row->cases;
      row->failed += result.verdict == Verdict::failed ? 1 : 0;
      row->skipped += result.verdict == Verdict::skipped ? 1 : 0;
      row->worst_error = std::max(row->worst_error, result.error);
    }
  }

  void print() const {
    for (const auto& [choice, count] : choices_)
      note(fmt::format("in {} case{}, {}", count, count == 1 ? "" : "s", choice));
    for (const auto& [reason, count] : skip_reasons_) note(fmt::format("skipped {}: {}", count, reason));
    note(fmt::format("\n{:<20}{:>7}{:>8}{:>9}{:>13}", "check", "cases", "failed", "skipped", "worst error"));
    for (const auto& [family, row] : rows_) {
      note(fmt::format("{:<20}{:>7}{:>8}{:>9}{:>13.1e}", family, row.cases, row.failed, row.skipped, row.worst_error));
    }
    note(fmt::format("\n{} passed, {} failed{}", total_.cases - total_.failed - total_.skipped, total_.failed,
                     total_.skipped > 0 ? fmt::format(", {} skipped", total_.skipped) : ""));
  }

  bool empty() const { return total_.cases == 0; }
  bool passed() const { return total_.failed == 0; }

 private:
  struct Row {
    int cases = 0, failed = 0, skipped = 0;
    double worst_error = 0;
  };

  std::map<std::string, Row> rows_;
  std::map<std::string, int> skip_reasons_, choices_;
  Row total_;
};

void check_kernels(Device& device, const Job& job, const std::vector<KernelCase>& cases, Table& table) {
  for (size_t first = 0; first < cases.size(); first += job.size()) {
    const size_t own = first + job.rank();
    const auto results = gather(job, own < cases.size() ? check_kernel(device, cases[own]) : CheckResult{});
    for (int rank = 0; rank < job.size() && first + rank < cases.size(); ++rank) {
      const KernelCase& test = cases[first + rank];
      table.add(name_of(test.kernel), test.name(), rank, results[rank]);
    }
  }
}

void check_groups(Device& device, const Job& job, const std::vector<CommunicationCase>& cases, bool split,
                  Table& table) {
  // Reversed, so that a rank's position in its group is not its order in the job.
  const Job group = split ? job.split(job.rank() % 2, -job.rank()) : job;
  const std::string groups = split ? "even and odd ranks" : "all ranks";
  std::unique_ptr<Communicator> communicator;
  const auto add_worst = [&](std::string_view family, const std::string& name, const CheckResult& own) {
    const std::vector<CheckResult> results = gather(job, own);
    auto shown = std::ranges::find(results, Verdict::failed, &CheckResult::verdict);
    if (shown == results.end()) shown = results.begin();  // Rank 0 is in the largest group.
    table.add(family, fmt::format("{}, {}", name, groups), shown - results.begin(), *shown);
    return shown->verdict;
  };
  CheckResult connection;
  try {
    communicator = device.connect(group, CommunicatorUse::collectives);
  } catch (const std::exception& error) {
    connection = {Verdict::failed, 0, error.what()};
  }
  if (add_worst("connect", "connect", connection) == Verdict::failed) return;
  for (const CommunicationCase& test : cases) {
    add_worst(test.family(), test.name(),
              check_communication(device, *communicator, group, communicator_stream(split ? 1 : 0), test));
  }
}

std::string timing_columns(const std::optional<KernelTiming>& timing) {
  if (!timing) return "skipped: too little device memory";
  const std::string rate =
      timing->operations > 0 ? fmt::format("{:.3f}", timing->operations / timing->seconds / 1e12) : "";
  return fmt::format("{:>12.1f}{:>10.1f}{:>10}", timing->seconds * 1e6, timing->bytes / timing->seconds / 1e9, rate);
}

}  // namespace

bool run_selftest(Device& device, const Job& job, const std::vector<CaseSizes>& sizes, const std::string& only) {
  Table table;
  std::vector<CommunicationCase> communication;
  for (const CaseSizes size : sizes) {
    check_kernels(device, job, selected(kernel_cases(size), only), table);
    std::ranges::copy(selected(communication_cases(size), only == "collectives" ? "" : only),
                      std::back_inserter(communication));
  }
  if (!communication.empty()) check_groups(device, job, communication, false, table);
  if (!communication.empty() && job.size() > 2) check_groups(device, job, communication, true, table);
  if (table.empty()) refuse_selection(only);
  table.print();
  return table.passed();
}

bool run_kernel_timings(Device& device, const Job& job, const std::string& only) {
  const auto cases = selected(timing_cases(device.target().kind == DeviceKind::cuda ? 32768 : 1024), only);
  if (cases.empty()) refuse_selection(only);
  note(fmt::format("{:<68}{:>12}{:>10}{:>10}", "kernel", "microseconds", "GB/s", "TFLOP/s"));
  int64_t failures = 0;
  for (const KernelCase& test : cases) {
    try {
      if (job.rank() == 0) note(fmt::format("{:<68}{}", test.name(), timing_columns(time_kernel(device, test))));
    } catch (const std::exception& error) {
      note(fmt::format("FAILED {}: {}", test.name(), error.what()));
      ++failures;
    }
  }
  job.sum({&failures, 1});
  return failures == 0;
}

}  // namespace tessera
