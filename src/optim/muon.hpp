#pragma once

#include "tessera/optim/optimizer.hpp"

namespace tessera {

// torch.optim.Muon with adjust_lr_fn = "match_rms_adamw" for ParameterGroup::hidden, and `rest` for the other groups.
std::shared_ptr<const Optimizer> make_muon(const OptimizerSettings& settings, std::shared_ptr<const Optimizer> rest);

}  // namespace tessera
