#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "tessera/comm/job.hpp"
#include "tessera/machine/target.hpp"
#include "tessera/program/program.hpp"

namespace tessera {

using Allocation = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Moves device memory between the ranks of one group. Calls are queued on a stream, like a device's.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // As described at `Collective`, with both sides given as addresses.
  virtual void collective(CollectiveKind kind, DType type, int64_t count, const void* in, void* out, Stream stream) = 0;
  // Each message's data is bound.
  virtual void exchange(std::span<const Message> messages, Stream stream) = 0;
};

// Numbered places in a device's streams, which tell the host how far the work has got.
class Marks {
 public:
  virtual ~Marks() = default;

  // Behind all that is queued on the stream. A mark that has been passed may be placed again.
  virtual void place(int mark, Stream stream) = 0;
  // Does not block.
  virtual bool passed(int mark) = 0;
  // Both are timed marks that have been passed.
  virtual double seconds_between(int first, int second) const = 0;
};

// Work on a stream runs in order, at some time before `synchronize` returns. Streams and events are small numbers.
// Kernels arrive with their operands bound to addresses and with the workspace that `workspace_grant` gives.
class Device {
 public:
  virtual ~Device() = default;

  virtual Target target() const = 0;
  virtual std::string description() const = 0;
  // The same, with what tells it from its node's other devices.
  virtual std::string name_on_node() const { return description(); }
  // Differs for another card, driver or library.
  virtual std::string identity() const { return description(); }
  // The FLOP/s of this rank's hardware at its best, if that is known.
  virtual std::optional<double> peak_rate(DType /*type*/) const { return std::nullopt; }
  // What is free for this rank in the device pool now, with no margin: it falls as libraries take memory too.
  virtual int64_t available_bytes() const = 0;
  // The same for the host pool: what is left of this rank's share of the node's memory and of the job's limit.
  virtual int64_t available_host_bytes() const = 0;
  // Then the two figures above describe the same bytes.
  bool pools_share_memory() const { return target().kind == DeviceKind::cpu; }

  // Zeroed and aligned to `buffer_alignment`. Host memory is pinned where copies need that.
  virtual Allocation allocate(Pool pool, int64_t bytes) = 0;
  // Makes sure that so many streams and events exist, so that none is created in a step.
  virtual void reserve(int streams, int events) = 0;
  // Does all slow set-up for this kernel before the first step. It may run the kernel, on the compute stream,
  // and may overwrite any of its floating-point operands.
  // Returns a line for the log where it made a choice that the user should know, such as the attention path.
  virtual std::optional<std::string> prepare(const Kernel& kernel) = 0;
  // The library's code on which this kernel has just run, by a name that holds from job to job. Empty for plain code.
  virtual std::string fast_path(const Kernel& /*kernel*/) { return {}; }
  // Those that `prepare` has timed as slower than plain code. They change bits, so the device leaves the choice to a
  // plan.
  virtual std::set<std::string> slow_paths() const { return {}; }
  // From now on kernels take any path but these. They must be prepared again.
  virtual void avoid(const std::set<std::string>& /*paths*/) {}
  // Collective over the group. It throws no SharedError, since ranks outside the group would not share it.
  virtual std::unique_ptr<Communicator> connect(const Job& group, CommunicatorUse use) = 0;
  virtual std::unique_ptr<Marks> make_marks(int count, bool timed) = 0;

  // On `host_stream`, a kernel that takes no workspace runs on the host's cores, and needs no `prepare`.
  virtual void launch(const Kernel& kernel, Stream stream) = 0;
  // Between any two of device memory, the host pool and ordinary host memory.
  virtual void copy(void* to, const void* from, int64_t bytes, Stream stream) = 0;
  virtual void record(int event, Stream stream) = 0;
  virtual void wait(int event, Stream stream) = 0;
  virtual void synchronize() = 0;
};

struct DeviceRequest {
  std::optional<DeviceKind> kind;  // Empty: CUDA if the job has GPUs, else the CPU.
  std::optional<int> threads;      // Empty: this rank's share of the cores.
  bool deterministic = true;
  bool share_gpu = false;  // Several ranks on one GPU are intended: a slow mode, for tests.
};

// Collective. Every rank gets the same kind and the same Target, or all throw one SharedError. Logs its choice.
std::unique_ptr<Device> open_device(const DeviceRequest& request, const Job& job);

}  // namespace tessera
