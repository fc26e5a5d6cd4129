#pragma once

#include <filesystem>

#include "tessera/core/dtype.hpp"

namespace tessera {

// Writes a checkpoint's model as a Hugging Face folder, on the calling rank and a block at a time. It replaces an
// earlier export there, and refuses to replace or sit beside any other model. If `newest`, a later
// checkpoint of the run, has another model.tokenizer, that is taken.
void export_model(const std::filesystem::path& checkpoint, const std::filesystem::path& folder, DType dtype,
                  const std::filesystem::path& newest = {});

}  // namespace tessera
