#pragma once

#include <string>
#include <vector>

#include "tessera/execute/check.hpp"
#include "tessera/selftest/kernel_check.hpp"

// The parts of a check. Each is collective, and adds its findings to the report.
namespace tessera::checking {

struct Context {
  Device& device;
  Executor& executor;
  const Job& job;
  CheckReport report;
  bool drops_slow_paths = false;

  // `own` is this rank's finding, or empty. Returns the lowest rank's, with its place, or nothing if no rank has one.
  std::string first_finding(const std::string& own) const;
  // Keeps the first.
  void record_failure(const std::string& failure);
};

// Each distinct kernel that this pipeline rank launches on the device, with its operands' alignments.
std::vector<KernelCase> distinct_kernels(const CompiledModel& model, int pipeline_rank);

// Gives up fast paths until all kernels agree with the reference, or a plain one does not. `miniature` may be null.
void check_kernels(Context& context, const PlannedModel& model, const CompiledModel* miniature);
// The executor is connected for this step.
void check_communicators(Context& context, const JobProgram& step);
void train_miniature(Context& context, const Miniature& miniature);

}  // namespace tessera::checking
