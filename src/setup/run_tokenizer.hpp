#pragma once

#include "tessera/data/token_data.hpp"
#include "tessera/setup/run_setup.hpp"

namespace tessera {

// Collective. Refuses data whose ids mean other tokens to the model, and returns the tokenizer and configuration files
// that this job's checkpoints keep. Either data may be null.
ModelFiles settle_model_files(const RunSetup& setup, const TokenData* train, const TokenData* validation,
                              const Job& job);

}  // namespace tessera
