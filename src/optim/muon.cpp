#include "muon.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace tessera {
namespace {

constexpr float muon_momentum = 0.95F;
constexpr int newton_schulz_iterations = 5;

// The Gram matrix is over the shorter side. For a tall matrix, the factor therefore stands on the right.
class NewtonSchulzWriter {
 public:
  NewtonSchulzWriter(const Shape& matrix, DType type, const Target& target)
      : rows_(matrix[0]), columns_(matrix[1]), side_(std::min(rows_, columns_)), type_(type), target_(target) {}

  Routine write() {
    const int64_t matrix_bytes = rows_ * columns_ * size_of(type_), square_elements = side_ * side_;
    routine_ = {fmt::format("orthogonalise {}x{}", rows_, columns_), {{"matrix", matrix_bytes}, {"scratch"}}};
    const Ref matrix{0}, even = scratch("even", matrix_bytes), odd = scratch("odd", matrix_bytes);
    gram_ = scratch("gram", square_elements * size_of(type_));
    square_ = scratch("square", square_elements * size_of(DType::f32));
    factor_ = scratch("factor", square_elements * size_of(type_));
    Ref x = matrix;
    for (int iteration = 0; iteration < newton_schulz_iterations; ++iteration) {
      const bool last = iteration + 1 == newton_schulz_iterations;
      const Ref next = last ? matrix : iteration % 2 == 0 ? even : odd;
      // That gives the update AdamW's usual root mean square, so that both can share a learning rate.
      iterate(x, next, iteration == 0, last ? 0.2F * std::sqrt(static_cast<float>(std::max(rows_, columns_))) : 1);
      x = next;
    }
    grant_workspace();
    return std::move(routine_);
  }

 private:
  Ref scratch(const char* name, int64_t bytes) {
    const Ref place{1, routine_.slots[1].bytes};
    routine_.slots[1].bytes += round_up(bytes, buffer_alignment);
    routine_.slots.push_back({name, bytes, place});
    return {static_cast<int32_t>(routine_.slots.size()) - 1};
  }

  kernels::Matmul product(int64_t m, int64_t n, int64_t k, Ref a, Ref b, Ref c) const {
    return {.m = m,
            .n = n,
            .k = k,
            .in_type = type_,
            .out_type = c == square_ ? DType::f32 : type_,
            .a = a,
            .b = b,
            .c = c};
  }

  void iterate(Ref x, Ref next, bool normalises, float scale) {
    const bool tall = rows_ > columns_;
    kernels::Matmul gram = product(side_, side_, std::max(rows_, columns_), x, x, gram_);
    (tall ? gram.a_transposed : gram.b_transposed) = true;
    routine_.kernels.insert(routine_.kernels.end(),
                            {gram, product(side_, side_, side_, gram_, gram_, square_),
                             kernels::NewtonSchulzFactor{side_, type_, normalises, scale, gram_, square_, factor_},
                             product(rows_, columns_, side_, tall ? x : factor_, tall ? factor_ : x, next)});
  }

  void grant_workspace() {
    int64_t most = 0;
    for (const Kernel& kernel : routine_.kernels) most = std::max(most, workspace_grant(kernel, target_));
    if (most == 0) return;
    const Ref memory = scratch("workspace", most);
    for (Kernel& kernel : routine_.kernels) {
      if (const int64_t bytes = workspace_grant(kernel, target_); bytes > 0) *workspace_of(kernel) = {memory, bytes};
    }
  }

  int64_t rows_, columns_, side_;
  DType type_;
  Target target_;
  Routine routine_;
  Ref gram_, square_, factor_;
};

class Muon : public Optimizer, MatrixRule {
 public:
  Muon(const OptimizerSettings& settings, std::shared_ptr<const Optimizer> rest)
      : settings_(settings), rest_(std::move(rest)) {}

 private:
  const MatrixRule* matrix_rule(ParameterGroup group) const override {
    return group == ParameterGroup::hidden ? this : nullptr;
  }
  std::vector<std::string> slots(ParameterGroup group) const override {
    return group == ParameterGroup::hidden ? std::vector<std::string>{"muon_momentum"} : rest_->slots(group);
  }
  void complete(StepValues& values, int64_t updates) const override { rest_->complete(values, updates); }

  Kernel direction(const Update& update) const override {
    return kernels::MuonDirection{.count = update.count,
                                  .type = update.direction_type,
                                  .beta = muon_momentum,
                                  .clip_norm = static_cast<float>(settings_.clip_norm),
                                  .totals = update.totals,
                                  .gradient = update.gradient,
                                  .momentum = update.slots.at(0),
                                  .direction = update.direction};
  }

  Routine transform(const Shape& matrix, DType type, const Target& target) const override {
    return NewtonSchulzWriter(matrix, type, target).write();
  }

  std::vector<Kernel> kernels(const Update& update) const override {
    if (update.group != ParameterGroup::hidden) return rest_->kernels(update);
    return {kernels::MuonStep{.count = update.count,
                              .type = update.direction_type,
                              .weight_decay = static_cast<float>(settings_.weight_decay),
                              .step = update.step,
                              .totals = update.totals,
                              .direction = update.direction,
                              .weights = update.weights,
                              .rounded = update.rounded}};
  }

  OptimizerSettings settings_;
  std::shared_ptr<const Optimizer> rest_;
};

}  // namespace

std::shared_ptr<const Optimizer> make_muon(const OptimizerSettings& settings, std::shared_ptr<const Optimizer> rest) {
  return std::make_shared<Muon>(settings, std::move(rest));
}

}  // namespace tessera
