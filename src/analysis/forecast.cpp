#include "tessera/analysis/forecast.hpp"

#include <algorithm>

#include "tessera/program/loop.hpp"

namespace tessera {

StepForecast forecast_step(const JobProgram& job, const Cluster& cluster, std::span<const int> nodes) {
  const int turns = turns_of(job);
  const Simulation once = simulate(job, cluster, nodes);
  const Simulation twice = turns > 1 ? simulate(unrolled(job, 2), cluster, nodes) : Simulation();
  StepForecast forecast{once.step_seconds};
  double turn = twice.step_seconds - once.step_seconds;
  for (const RankTimes& rank : once.distinct) {
    BusySeconds busy = rank.busy;
    if (turns > 1) {
      const RankTimes& longer = twice.of_rank(rank.ranks.front());
      // In so short a step, a rank may still hide a turn's work in time for which it would have waited.
      turn = std::max(turn, (twice.step_seconds - longer.idle) - (once.step_seconds - rank.idle));
      for (const auto part : {&BusySeconds::compute, &BusySeconds::host_kernels, &BusySeconds::to_device,
                              &BusySeconds::to_host, &BusySeconds::collectives, &BusySeconds::messages})
        busy.*part += (turns - 1) * (longer.busy.*part - busy.*part);
    }
    if (busy.compute > forecast.busiest.compute) forecast.busiest = busy;
  }
  // The two are extrapolated apart, but no step is shorter than a rank's kernels.
  forecast.step_seconds = std::max(forecast.step_seconds + (turns - 1) * turn, forecast.busiest.compute);
  return forecast;
}

}  // namespace tessera
