#pragma once

#include <cstdint>

#include "training_data.hpp"

namespace tessera {

enum class Start : uint8_t { fresh, continued, branched };

// Collective. Takes the run's newest sound checkpoint or, where it has none, checkpoint.restart_from.
Start choose_training_start(RunSetup& setup, const Job& job);

// Collective. The header that this job's checkpoints get. Refuses a restart that would continue other mathematics.
CheckpointHeader header_for(const RunSetup& setup, Start start, const TrainingData& data, int64_t last_step,
                            const Job& job);

}  // namespace tessera
