#include <fmt/ranges.h>

#include "parts.hpp"
#include "tessera/analysis/verifier.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/stopwatch.hpp"

namespace tessera {
namespace checking {

std::string Context::first_finding(const std::string& own) const {
  const auto first = static_cast<int>(job.minimum(own.empty() ? job.size() : job.rank()));
  if (first == job.size()) return {};
  int64_t others = own.empty() || job.rank() == first ? 0 : 1;
  job.sum({&others, 1});
  std::string text = fmt::format("{}, on {}, {}{}", own, job.rank_and_host(), device.name_on_node(),
                                 others > 0 ? fmt::format(". {} more rank(s) failed too", others) : "");
  job.broadcast(text, first);
  return text;
}

void Context::record_failure(const std::string& failure) {
  if (report.failure.empty()) report.failure = failure;
}

}  // namespace checking

namespace {

void log_outcome(const CheckReport& report) {
  if (!report.failure.empty()) return;
  const std::string errors = report.loss_error && report.gradient_error
                                 ? fmt::format(
                                       "a miniature's loss is within {:.1e} of the reference's and its "
                                       "gradients within {:.1e}; ",
                                       *report.loss_error, *report.gradient_error)
                                 : "";
  note(fmt::format("check   passed in {:.1f} s: {}{} kernels, {} more at their real sizes, and {} collectives",
                   report.seconds, errors, report.kernels, report.sampled_kernels, report.collectives));
  if (report.untried_kernels > 0)
    note(fmt::format("check   {} kernel(s) would take too long at their real sizes", report.untried_kernels));
}

}  // namespace

CheckReport check_plan(const PlanRequest& request, const PlannedModel& model, Device& device, Executor& executor,
                       const Job& job) {
  const Stopwatch watch;
  checking::Context context{device, executor, job, {.avoided_paths = model.avoided_paths}};
  // That changes the rounding, so a timing has a say only before a run's first step, and never against a given plan.
  context.drops_slow_paths = request.earlier_plan.empty() && !request.settings.parallel.plan;
  executor.resize(0, 0);
  executor.connect(model.step().communicators);
  heartbeat("checking the job");
  std::optional<Miniature> miniature;
  job.agree([&] { miniature = plan_miniature(request, model); });
  if (!miniature) warn("no miniature of this model is small enough for the reference, so the check trains none");
  checking::check_kernels(context, model, miniature ? &miniature->compiled : nullptr);
  try {
    checking::check_communicators(context, model.step());
    if (miniature) {
      job.on_first_rank([&] { verify(miniature->compiled.step()); });
      checking::train_miniature(context, *miniature);
    }
  } catch (const Error&) {  // After one fault of a GPU every call fails, and the first is what the user needs.
    if (context.report.failure.empty()) throw;
    fail("the check failed: {}", context.report.failure);
  }
  executor.resize(0, 0);
  context.report.seconds = watch.seconds();
  log_outcome(context.report);
  return context.report;
}

}  // namespace tessera
