#include "tessera/optim/optimizer.hpp"

#include <cmath>

#include "muon.hpp"
#include "tessera/core/error.hpp"

namespace tessera {
namespace {

bool decays(ParameterGroup group) {
  switch (group) {
    case ParameterGroup::matrices:
    case ParameterGroup::hidden: return true;
    case ParameterGroup::vectors:
    case ParameterGroup::frozen:
    case ParameterGroup::base: break;
  }
  return false;
}

// What AdamW and SGD have in common.
kernels::OptimizerStep elementwise_step(const OptimizerSettings& settings, const Update& update) {
  return {.count = update.count,
          .weight_decay = decays(update.group) ? static_cast<float>(settings.weight_decay) : 0,
          .clip_norm = static_cast<float>(settings.clip_norm),
          .step = update.step,
          .totals = update.totals,
          .gradient = update.gradient,
          .weights = update.weights,
          .rounded = update.rounded};
}

class AdamW : public Optimizer {
 public:
  explicit AdamW(const OptimizerSettings& settings) : settings_(settings) {}

 private:
  std::vector<std::string> slots(ParameterGroup /*group*/) const override { return {"first_moment", "second_moment"}; }

  std::vector<Kernel> kernels(const Update& update) const override {
    kernels::OptimizerStep step = elementwise_step(settings_, update);
    step.beta1 = settings_.beta1;
    step.beta2 = settings_.beta2;
    step.epsilon = static_cast<float>(settings_.epsilon);
    step.first_moment = update.slots.at(0);
    step.second_moment = update.slots.at(1);
    return {step};
  }

  void complete(StepValues& values, int64_t updates) const override {
    const auto count = static_cast<double>(updates);
    values.first_correction = static_cast<float>(1 / (1 - std::pow(settings_.beta1, count)));
    values.second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(settings_.beta2, count)));
  }

  OptimizerSettings settings_;
};

class Sgd : public Optimizer {
 public:
  explicit Sgd(const OptimizerSettings& settings) : settings_(settings) {}

 private:
  std::vector<std::string> slots(ParameterGroup /*group*/) const override {
    if (settings_.momentum == 0) return {};
    return {"first_moment"};
  }

  std::vector<Kernel> kernels(const Update& update) const override {
    kernels::OptimizerStep step = elementwise_step(settings_, update);
    step.adam = false;
    step.beta1 = settings_.momentum;
    if (settings_.momentum != 0) step.first_moment = update.slots.at(0);
    return {step};
  }

  OptimizerSettings settings_;
};

}  // namespace

std::shared_ptr<const Optimizer> make_optimizer(const OptimizerSettings& settings) {
  switch (settings.kind) {
    case OptimizerKind::adamw: return std::make_shared<AdamW>(settings);
    case OptimizerKind::sgd: return std::make_shared<Sgd>(settings);
    case OptimizerKind::muon: return make_muon(settings, std::make_shared<AdamW>(settings));
  }
  fail("the optimizer is of an unknown type");
}

std::vector<std::string> slots_of(const Optimizer* optimizer, ParameterGroup group) {
  if (optimizer == nullptr || !is_trained(group)) return {};
  return optimizer->slots(group);
}

}  // namespace tessera
