#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "../back_ends.hpp"
#include "../host_memory.hpp"
#include "kernels/grids/winograd.hpp"
#include "kernels/run.hpp"
#include "mpi_communicator.hpp"
#include "onednn/matmul.hpp"
#include "onednn/windows.hpp"
#include "parallel.hpp"
#include "tessera/core/stopwatch.hpp"
#include "tessera/device/reference.hpp"
#include "tiles/register_tiles.hpp"

namespace tessera {
namespace cpu {
namespace {

constexpr const char *library_products = "oneDNN's products", *library_convolutions = "oneDNN's convolutions",
                     *library_poolings = "oneDNN's poolings";

const kernels::Matmul* as_bf16_matmul(const Kernel& kernel) {
  const auto* matmul = std::get_if<kernels::Matmul>(&kernel);
  return matmul != nullptr && matmul->in_type == DType::bf16 ? matmul : nullptr;
}

// One thread's FLOP/s on factors that stay in its first-level cache. The best of many short bursts is that of a core
// which nothing disturbs.
double tile_rate(bool paired) {
  constexpr int64_t m = 12, n = 64, k = 64, calls = 100, bursts = 200;
  struct alignas(64) {
    float a[m * k], b[k * n], c[m * n];
  } own{};
  double least = std::numeric_limits<double>::max();
  for (int burst = 0; burst < bursts; ++burst) {
    const Stopwatch watch;
    for (int call = 0; call < calls; ++call) multiply(m, n, k, {{own.a, k}}, Panels(own.b, k, paired), {}, {own.c, n});
    least = std::min(least, watch.seconds());
  }
  return (paired ? 4 : 2) * m * n * k * calls / least;
}

class CpuMarks final : public Marks {
 public:
  CpuMarks(std::shared_ptr<PendingMessages> pending, int count, bool timed)
      : pending_(std::move(pending)), points_(count), times_(timed ? count : 0) {}
  CpuMarks(const CpuMarks&) = delete;
  CpuMarks& operator=(const CpuMarks&) = delete;
  ~CpuMarks() override { pending_->forget(times_); }

  void place(int mark, Stream stream) override {
    points_.at(mark) = pending_->end_of(stream);
    if (!times_.empty()) pending_->note_time(points_[mark], times_[mark]);
  }
  bool passed(int mark) override {
    pending_->poll();
    return pending_->passed(points_.at(mark));
  }
  double seconds_between(int first, int second) const override {
    return std::chrono::duration<double>(times_.at(second) - times_.at(first)).count();
  }

 private:
  std::shared_ptr<PendingMessages> pending_;
  std::vector<PendingMessages::Point> points_;
  std::vector<PendingMessages::Clock::time_point> times_;
};

// Everything except an exchange runs when it is issued, so streams and events wait only for messages.
class CpuDevice final : public Device {
 public:
  CpuDevice(const Target& target, const Job& node, int64_t piece_bytes)
      : target_(target), memory_(node), piece_bytes_(piece_bytes) {}

  Target target() const override { return target_; }
  std::string description() const override {
    return fmt::format("CPU, {} thread{} a rank, {}{}", target_.threads, target_.threads == 1 ? "" : "s",
                       name_of(vector_level()), native_bf16_ ? " with bf16" : "");
  }
  int64_t available_bytes() const override { return memory_.available_bytes(); }
  int64_t available_host_bytes() const override { return memory_.available_bytes(); }

  Allocation allocate(Pool, int64_t bytes) override {
    const int64_t length = std::max<int64_t>(bytes, 1);
    void* memory = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail("cannot allocate {}: {}", format_bytes(bytes), std::strerror(errno));
    madvise(memory, length, MADV_HUGEPAGE);
    // Touching the pages now keeps page faults out of the first step, and spreads them over the threads' memories.
    launch(kernels::Zero{.bytes = length, .out = Ref::at(memory)}, compute_stream);
    return memory_.counted({static_cast<std::byte*>(memory), [=](std::byte* start) { munmap(start, length); }}, bytes);
  }

  std::optional<double> peak_rate(DType type) const override {
    if (is_bf16(type) && amx_) return std::nullopt;
    return target_.threads * tile_rate(is_bf16(type) && multiplies_pairs());
  }

  std::optional<std::string> prepare(const Kernel& kernel) override {
    omp_set_num_threads(target_.threads);
    const kernels::Matmul* matmul = as_bf16_matmul(kernel);
    if (matmul == nullptr) return windows_.prepare(kernel);
    if (goes_to_library(*matmul) || takes_pairs(*matmul)) return "bf16 products use the processor's bf16 instructions";
    if (!native_bf16_) return "bf16 products run at fp32 speed: Tessera uses only AVX-512's bf16 instructions";
    return "some bf16 products run at fp32 speed: oneDNN has no bf16 code that fits their workspace";
  }

  std::string fast_path(const Kernel& kernel) override {
    if (const kernels::Matmul* matmul = as_bf16_matmul(kernel)) return goes_to_library(*matmul) ? library_products : "";
    const std::string path = window_path(kernel);
    return avoided_.contains(path) ? "" : path;
  }
  void avoid(const std::set<std::string>& paths) override { avoided_ = {paths.begin(), paths.end()}; }

  std::unique_ptr<Communicator> connect(const Job& group, CommunicatorUse /*use*/) override {
    return connect_mpi(group, pending_, piece_bytes_);
  }
  std::unique_ptr<Marks> make_marks(int count, bool timed) override {
    return std::make_unique<CpuMarks>(pending_, count, timed);
  }

  void launch(const Kernel& kernel, Stream stream) override {
    begin_work(stream);
    const kernels::Matmul* matmul = as_bf16_matmul(kernel);
    if (matmul != nullptr && goes_to_library(*matmul)) return onednn_.run(*matmul);
    std::visit(
        [&]<class K>(const K& k) {
          if constexpr (kernels::Windowed<K>) {
            if (!avoided_.empty() && avoided_.contains(window_path(kernel))) return run_plainly(k);
            windows_.run(kernel);
          } else {
            run_kernel(k);
          }
        },
        kernel);
  }

  void copy(void* to, const void* from, int64_t bytes, Stream stream) override {
    begin_work(stream);
    for_shares(bytes, 1, [&](Range range) {
      std::memcpy(static_cast<std::byte*>(to) + range.begin, static_cast<const std::byte*>(from) + range.begin,
                  range.size());
    });
  }

  void reserve(int, int events) override { events_.resize(std::max<size_t>(events_.size(), events)); }
  void record(int event, Stream stream) override { events_.at(event) = pending_->end_of(stream); }
  void wait(int event, Stream) override { pending_->complete(events_.at(event)); }
  void synchronize() override { pending_->complete_all(); }

 private:
  bool goes_to_library(const kernels::Matmul& matmul) {
    return native_bf16_ && (amx_ || !takes_pairs(matmul)) && !avoided_.contains(library_products) &&
           onednn_.prepare(matmul);
  }

  std::string window_path(const Kernel& kernel) {
    if (!windows_.uses_library(kernel)) return "";
    return work_of(kernel).matmul_operations > 0 ? library_convolutions : library_poolings;
  }

  template <kernels::Windowed K>
  static void run_plainly(const K& k) {
    if constexpr (!std::is_same_v<K, kernels::Pooling> && !std::is_same_v<K, kernels::PoolingBackward>) {
      if (has_own_code(k)) return run_kernel(k);
    }
    run_reference(k);
  }

  void begin_work(Stream stream) {
    pending_->poll();
    pending_->complete(pending_->end_of(stream));
    omp_set_num_threads(target_.threads);
  }

  Target target_;
  HostMemory memory_;
  int64_t piece_bytes_;
  std::shared_ptr<PendingMessages> pending_ = std::make_shared<PendingMessages>();
  std::vector<PendingMessages::Point> events_;
  bool native_bf16_ = vector_level() == VectorLevel::avx512 && processor_multiplies_bf16();
  bool amx_ = processor_has_amx();
  OneDnnMatmuls onednn_;
  Windows windows_{amx_};
  std::set<std::string, std::less<>> avoided_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Device> open_cpu_device(const Target& target, const Job& job, int64_t piece_bytes) {
  return std::make_unique<cpu::CpuDevice>(target, job.node(), piece_bytes);
}

}  // namespace tessera
