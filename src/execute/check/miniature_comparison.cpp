// How far a sound run may be from the reference depends on the model. So the reference also runs with its weights
// moved by a little more than rounding, and the job may differ by a few times what that changes.
#include <algorithm>
#include <cmath>

#include "miniature_run.hpp"
#include "parts.hpp"
#include "tessera/comm/number_bytes.hpp"
#include "tessera/device/local_device.hpp"

namespace tessera::checking {
namespace {

struct Precision {
  double noise;           // On the weights of the second reference.
  double loss, gradient;  // Relative errors that are allowed in any case.
};
constexpr Precision in_fp32 = {1e-6, 2e-5, 1e-4}, in_bf16 = {0x1p-8, 5e-3, 2e-2};
constexpr double times_the_noise = 5;
// Rounding can carry an activation across a ReLU's kink. That seldom happens twice, whereas a fault stays.
constexpr int most_seeds = 3;

double squared_distance(std::span<const float> first, std::span<const float> second) {
  double sum = 0;
  for (size_t index = 0; index < first.size(); ++index)
    sum += std::pow(double{first[index]} - (second.empty() ? 0 : second[index]), 2);
  return sum;
}

class Comparison {
 public:
  // In the order of cause and effect, so that the first finding is nearest to the fault.
  Comparison(const Trial& found, const Trial& reference, const Trial& noisy, const Precision& precision,
             const ModelState& state, int rank)
      : found_(found), reference_(reference), noisy_(noisy), precision_(precision) {
    add_loss(0, "loss");
    add_gradients(state, rank);
    add_loss(1, "loss after an update");
    add_loss(2, "loss in an evaluation");
  }

  double loss_error = 0, gradient_error = 0;
  std::string finding;

 private:
  void add_loss(size_t run, const std::string& what) {
    judge(what, loss_error, found_.losses.at(run), reference_.losses.at(run), noisy_.losses.at(run), precision_.loss);
  }

  void add_gradients(const ModelState& state, int rank) {
    double squares = 0, elements = 0;
    for (const std::vector<float>& whole : reference_.gradients) {
      squares += squared_distance(whole, {});
      elements += static_cast<double>(whole.size());
    }
    for (size_t tensor = 0; tensor < found_.gradients.size(); ++tensor) {
      if (found_.gradients[tensor].empty()) continue;
      const std::span<const float> whole = reference_.gradients[tensor];
      std::span<const float> rest = found_.gradients[tensor];
      double error = 0;
      for (const Range run : state.held(tensor, {0, std::ssize(whole)}, rank)) {
        error += squared_distance(rest.first(run.size()), whole.subspan(run.begin, run.size()));
        rest = rest.subspan(run.size());
      }
      // A gradient that is zero but for rounding, as that of the keys' bias is, is measured against the others.
      const double size = std::sqrt(squared_distance(whole, {})) +
                          0.05 * std::sqrt(squares / elements * static_cast<double>(whole.size()));
      judge_errors("gradient of " + state.tensors()[tensor].name, gradient_error, std::sqrt(error) / size,
                   std::sqrt(squared_distance(whole, noisy_.gradients[tensor])) / size, precision_.gradient);
    }
    judge("gradient norm", gradient_error, found_.gradient_norm, reference_.gradient_norm, noisy_.gradient_norm,
          precision_.gradient + largest_noise_);
  }

  void judge(const std::string& what, double& worst, double found, double expected, double noisy, double least) {
    judge_errors(what, worst, std::abs(found / expected - 1), std::abs(noisy / expected - 1), least);
  }

  void judge_errors(const std::string& what, double& worst, double error, double noise, double least) {
    if (std::isnan(error)) error = INFINITY;
    worst = std::max(worst, error);
    largest_noise_ = std::max(largest_noise_, noise);
    const double allowed = least + times_the_noise * noise;
    if (error <= allowed || !finding.empty()) return;
    finding = fmt::format("the miniature's {} differs from the reference's by {:.1e}, where {:.1e} is allowed", what,
                          error, allowed);
  }

  const Trial &found_, &reference_, &noisy_;
  Precision precision_;
  double largest_noise_ = 0;
};

double largest_of(const Job& job, double own) {
  double largest = 0;
  for (const std::string& bytes : job.gather_all(string_of<double>({&own, 1})))
    largest = std::max(largest, numbers_from<double>(bytes).front());
  return largest;
}

}  // namespace

void train_miniature(Context& context, const Miniature& miniature) {
  const Job& job = context.job;
  const Precision& precision = is_bf16(miniature.plan.compute) ? in_bf16 : in_fp32;
  const Job alone = job.split(-1, 0);
  const std::unique_ptr<Device> plain = open_reference_device();
  Executor plain_executor(*plain, alone, {}, 0, 0);
  // Every rank has a reference of its own, so nothing that is compared crosses a link.
  MiniatureRun reference(miniature, true, *plain, plain_executor, alone);
  MiniatureRun planned(miniature, false, context.device, context.executor, job);
  std::string finding;
  for (int seed = 1; seed <= most_seeds; ++seed) {
    Trial expected, noisy;
    job.agree([&] {
      expected = reference.train(seed);
      noisy = reference.train(seed, precision.noise);
    });
    const Trial found = planned.train(seed);
    const Comparison comparison(found, expected, noisy, precision, planned.state(), job.rank());
    context.report.loss_error = largest_of(job, comparison.loss_error);
    context.report.gradient_error = largest_of(job, comparison.gradient_error);
    finding = context.first_finding(comparison.finding);
    // A race, or a fault that comes and goes, need not be large.
    const bool repeats = !context.device.target().deterministic || planned.train(seed) == found;
    const std::string unrepeatable =
        context.first_finding(repeats ? "" : "the miniature gave other bits when it was trained again");
    if (finding.empty()) finding = unrepeatable;
    if (finding.empty() || !unrepeatable.empty() || !context.report.failure.empty()) break;
  }
  context.record_failure(finding);
}

}  // namespace tessera::checking
