#pragma once

#include <string>

#include "tessera/core/error.hpp"
#include "tessera/setup/run_setup.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {

// The text of the file that parallel.plan names, if it names one.
inline std::string read_given_plan(const RunSetup& setup) {
  const auto& file = setup.settings.parallel.plan;
  try {
    return file ? read_file(*file, 256 * MiB) : "";
  } catch (const Error& error) {
    refuse("{}: parallel.plan: {}", setup.deck.origin("parallel.plan"), error.what());
  }
}

}  // namespace tessera
