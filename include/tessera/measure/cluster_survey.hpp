#pragma once

#include <optional>

#include "tessera/measure/rate_meter.hpp"

namespace tessera {

struct WantedFigures {
  std::optional<DType> rates;  // The device's, for this precision.
  bool links = false;          // Between ranks.
  bool host_link = false;      // With the host's memory bandwidth.
};

struct ClusterSurvey {
  Cluster cluster;  // Typical where it was not measured.
  LinkClasses links;
};

// Collective, and the same on every rank.
ClusterSurvey survey_cluster(Device& device, const Job& job, const WantedFigures& wanted, Effort effort);

// Collective and quick. Every rank gets the same cluster, with the job's own ranks on a node. What is not
// wanted is typical. It allocates for a moment, and leaves libraries loaded, so it comes before the arenas.
Cluster measure_cluster(Device& device, const Job& job, const WantedFigures& wanted);

}  // namespace tessera
