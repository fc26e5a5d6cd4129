#pragma once

#include <filesystem>

#include "tessera/core/dtype.hpp"

namespace tessera {

struct ExportOptions {
  DType dtype = DType::f32;
  bool adapter = false;          // A LoRA run's adapters as a PEFT folder, and not the merged model.
  std::filesystem::path newest;  // A later checkpoint of the run. If it has another model.tokenizer, that is taken.
};

// Writes a checkpoint's model as a Hugging Face folder, on the calling rank and a block at a time. It replaces an
// earlier export of the same kind there, and refuses to replace or sit beside any other model.
void export_model(const std::filesystem::path& checkpoint, const std::filesystem::path& folder,
                  const ExportOptions& options = {});

}  // namespace tessera
