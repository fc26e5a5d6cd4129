#include <algorithm>
#include <set>

#include "parts.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/machine/kernel_time.hpp"

namespace tessera::checking {
namespace {

// The kernels at real sizes get so much of the device's predicted time, and so many terms on the host.
constexpr double seconds_for_real_sizes = 3;
constexpr int64_t terms_in_all = 200'000'000, most_terms_of_kernel = 20'000'000;
constexpr int most_rounds = 12;

class KernelList {
 public:
  void add(const Program& program) {
    const auto in_arena = [&](const Ref& ref) { return program.buffers[ref.slot].offset + ref.offset; };
    std::set<std::pair<int, std::vector<int64_t>>> calls;
    for (const Instruction& instruction : program.instructions) {
      if (const auto* launch = std::get_if<Launch>(&instruction.operation)) add(launch->kernel(), in_arena);
      const auto* call = std::get_if<Call>(&instruction.operation);
      if (call == nullptr) continue;
      std::vector<int64_t> starts;
      std::ranges::transform(call->bindings, std::back_inserter(starts), in_arena);
      std::vector<int64_t> alignments = starts;
      for (int64_t& start : alignments) start %= buffer_alignment;
      if (!calls.emplace(call->routine, std::move(alignments)).second) continue;
      const Routine& routine = program.routines[call->routine];
      const auto in_slot = [&](const Ref& ref) { return starts[ref.slot] + ref.offset; };
      for (const Slot& slot : routine.slots) {
        if (slot.within) starts.push_back(in_slot(slot.within));
      }
      for (const Kernel& kernel : routine.kernels) add(kernel, in_slot);
    }
  }

  std::vector<KernelCase> cases;

 private:
  void add(Kernel kernel, const std::function<int64_t(const Ref&)>& offset_of) {
    const auto pair = in_place_pair(kernel);
    const bool in_place = pair && offset_of(pair->first) == offset_of(pair->second);
    if (Workspace* workspace = workspace_of(kernel)) *workspace = {};
    std::string form = describe(kernel) + (in_place ? " in place" : "");
    rewrite_operands(kernel, [&](const Operand& operand) {
      const int64_t offset = offset_of(operand.ref) % buffer_alignment;
      form += fmt::format(" {}", offset);
      return Ref{.slot = 0, .offset = offset};
    });
    if (known_.insert(form).second) cases.push_back({.kernel = kernel, .in_place = in_place, .any_sizes = true});
  }

  std::set<std::string> known_;
};

// The quickest first, as far as the time goes.
std::vector<KernelCase> real_sizes(const PlannedModel& model, int pipeline_rank, CheckReport& report) {
  std::vector<KernelCase> cases = distinct_kernels(model.compiled, pipeline_rank);
  std::erase_if(cases, [](const KernelCase& test) { return !can_check_samples(test.kernel); });
  for (KernelCase& test : cases) {
    if (auto* matmul = std::get_if<kernels::Matmul>(&test.kernel)) matmul->targets = {};
  }
  // A CPU first has to map the operands' pages.
  const double filling = model.plan.target.kind == DeviceKind::cpu ? 1e9 : 1e11;
  const auto seconds = [&](const KernelCase& test) {
    return kernel_seconds(test.kernel, model.rates.device) + traffic_bytes(test.kernel) / filling;
  };
  std::ranges::stable_sort(cases, {}, seconds);
  double total = 0;
  const auto end = std::ranges::find_if(
      cases, [&](const KernelCase& test) { return (total += seconds(test)) > seconds_for_real_sizes; });
  report.untried_kernels = cases.end() - end;
  cases.erase(end, cases.end());
  return cases;
}

// An fp8 job's miniature may be in bf16. Its kernels that round to 8 bits are then tried on one row of blocks.
void add_small_quantizers(std::vector<KernelCase>& small, const CompiledModel& model, int pipeline_rank) {
  const auto quantizes = [](const KernelCase& test) { return std::holds_alternative<kernels::Quantize>(test.kernel); };
  if (std::ranges::any_of(small, quantizes)) return;
  const auto shrink = []<class K>(K& k) {
    if constexpr (std::is_same_v<K, kernels::Quantize>) {
      k.matrix = {fp8_block, 4 * fp8_block, k.matrix.scales};
      return true;
    } else if constexpr (requires { k.narrow; }) {
      k.rows = fp8_block;
      return static_cast<bool>(k.narrow.by_rows);
    }
    return false;
  };
  std::set<std::string> known;
  for (KernelCase& test : distinct_kernels(model, pipeline_rank)) {
    if (std::visit(shrink, test.kernel) && known.insert(describe(test.kernel)).second) small.push_back(test);
  }
}

// One pass over a rank's kernels.
struct KernelRound {
  std::set<std::string> passed;  // Each kernel, and its path.
  std::string finding, path, failed;

  void add(const KernelCase& test, const CheckResult& result) {
    heartbeat();
    const std::string kernel = describe(test.kernel) + (result.path.empty() ? "" : " through " + result.path);
    if (result.verdict == Verdict::passed) passed.insert(kernel);
    if (result.verdict != Verdict::failed || !finding.empty()) return;
    finding = fmt::format("the kernel {} is wrong: {}", kernel, result.message);
    path = result.path;
    failed = kernel;
  }
};

// All ranks go by the first that has found one, so that they compute alike.
bool avoid_slow_path(Context& context) {
  const Job& job = context.job;
  std::string path;
  for (const std::string& slow : context.device.slow_paths())
    path = context.report.avoided_paths.contains(slow) ? path : slow;
  const auto first = static_cast<int>(job.minimum(path.empty() ? job.size() : job.rank()));
  if (first == job.size()) return false;
  job.broadcast(path, first);
  note(fmt::format("check   the job does without {}, which is slower here than separate kernels", path));
  context.report.avoided_paths.insert(path);
  return true;
}

}  // namespace

std::vector<KernelCase> distinct_kernels(const CompiledModel& model, int pipeline_rank) {
  KernelList list;
  for (const auto& [name, job] : model.entry_points) list.add(job.programs[pipeline_rank]);
  return std::move(list.cases);
}

void check_kernels(Context& context, const PlannedModel& model, const CompiledModel* miniature) {
  const Job& job = context.job;
  CheckReport& report = context.report;
  const int pipeline_rank = model.step().program_of_rank[job.rank()];
  const std::vector<KernelCase> large = real_sizes(model, pipeline_rank, report);
  std::vector<KernelCase> small =
      miniature != nullptr ? distinct_kernels(*miniature, pipeline_rank) : std::vector<KernelCase>();
  add_small_quantizers(small, model.compiled, pipeline_rank);
  report.kernels = std::ssize(small);
  report.sampled_kernels = std::ssize(large);
  const int64_t terms = std::min(terms_in_all / std::max<int64_t>(std::ssize(large), 1), most_terms_of_kernel);
  for (int rounds = 1;; ++rounds) {
    heartbeat("checking the kernels");
    report.choices.clear();
    KernelRound round;
    job.agree([&] {
      context.device.avoid(report.avoided_paths);
      for (const KernelCase& test : small) round.add(test, check_kernel(context.device, test));
      for (const KernelCase& test : large) {
        const CheckResult result = check_samples(context.device, test, terms);
        round.add(test, result);
        if (!result.choice.empty()) report.choices.insert(result.choice);
      }
    });
    const std::string finding = context.first_finding(round.finding);
    if (finding.empty() && context.drops_slow_paths && avoid_slow_path(context)) continue;
    if (finding.empty()) return;
    const auto first = static_cast<int>(job.minimum(round.finding.empty() ? job.size() : job.rank()));
    job.broadcast(round.path, first);
    job.broadcast(round.failed, first);
    // The same code on the same operands cannot be right on one device and wrong on another.
    const bool right_elsewhere = job.minimum(round.finding.empty() && round.passed.contains(round.failed) ? 0 : 1) == 0;
    if (right_elsewhere)
      return context.record_failure(finding + ". It is right on other ranks, so suspect that device");
    if (round.path.empty() || rounds >= most_rounds) return context.record_failure(finding);
    warn(fmt::format("{}. The job does without {}, and may be slower", finding, round.path));
    report.avoided_paths.insert(round.path);
  }
}

}  // namespace tessera::checking
