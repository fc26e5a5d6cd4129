#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/data/sample_data.hpp"

// What a network's weights take and give, where their checkpoint or export does not record it.
namespace tessera {

struct NetworkSamples {
  SampleShapes shapes;
  int64_t classes = 0;  // A classifier's.
};
NetworkSamples samples_of(const Architecture& architecture);

// For a checkpoint whose normalisation is not marked as `decoded`: its version read packed datasets as their stored
// integers. This looks for its training files, under its own data.train and under `elsewhere`. If they turn up, the
// statistics are converted to the unpacked units and marked, or refused where that cannot be exact. `kept` says which
// statistics the job will use. A job that `continues` the run gets the fingerprint converted too.
struct HeaderUse {
  std::span<const std::string> elsewhere;
  Normalize kept = Normalize::both;
  bool continues = false;
};
void complete_network_header(CheckpointHeader& saved, const std::filesystem::path& file, const HeaderUse& use);

// The same for an export, which is never refused: statistics that cannot be converted stay unmarked.
Normalization normalization_to_export(CheckpointHeader saved, const std::filesystem::path& file);
// As opposed to weights that another program saved.
bool is_tessera_export(const std::filesystem::path& folder);

}  // namespace tessera
