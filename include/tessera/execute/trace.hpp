#pragma once

#include <filesystem>
#include <span>

#include "tessera/execute/executor.hpp"
#include "tessera/machine/cluster.hpp"

namespace tessera {

// Collective. Writes one file in Chrome's trace format, which Perfetto opens: a process for each rank and a track for
// each stream. A path that cannot be written is refused, as a SharedError. For the step that is to be traced:
//
//     const std::vector<TimeSpan> times = executor.run_traced(program);  // In place of executor.run(program).
//     write_trace(path, program, job_program.communicators, times, job);
void write_trace(const std::filesystem::path& path, const Program& program, std::span<const Partition> communicators,
                 std::span<const TimeSpan> times, const Job& job);

// The same of a simulation, with one process for ranks that are alike.
void write_simulated_trace(const std::filesystem::path& path, const JobProgram& step, const Cluster& rates);

}  // namespace tessera
