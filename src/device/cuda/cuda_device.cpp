#include "cuda_device.hpp"

#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <string_view>
#include <thread>

#include "../cpu/kernels/run.hpp"
#include "../host_limits.hpp"
#include "attention/fused_attention.hpp"
#include "cublas/gemm_tuner.hpp"
#include "cudnn/cudnn_library.hpp"
#include "cutlass/gated_products.hpp"
#include "cutlass/grouped_gemm.hpp"
#include "launcher.hpp"
#include "nccl_communicator.hpp"
#include "pinned_pieces.hpp"
#include "tessera/core/overloaded.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/units.hpp"
#include "tessera/program/print.hpp"

namespace tessera::cuda {
namespace {

cudaDeviceProp current_properties() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "asking for the current GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "asking for the GPU's properties");
  return properties;
}

Allocation owning(void* address, cudaError_t (*release)(void*)) {
  return {static_cast<std::byte*>(address), [release](std::byte* memory) {
            if (may_wait_for_gpu()) release(memory);
          }};
}

void check_allocation(cudaError_t status, int64_t bytes, const char* kind) {
  if (status != cudaErrorMemoryAllocation) return check(status, "allocating memory");
  cudaGetLastError();
  refuse("cannot allocate {} of {} memory. Use a smaller microbatch or more ranks", format_bytes(bytes), kind);
}

Allocation pinned_in_pieces(int64_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) check_allocation(cudaErrorMemoryAllocation, bytes, "host");
  madvise(start, bytes, MADV_HUGEPAGE);
  Allocation memory(static_cast<std::byte*>(start), [bytes](std::byte* first) {
    if (!may_wait_for_gpu()) return;
    for_pinned_pieces(first, first, bytes, [&](int64_t offset, int64_t) { cudaHostUnregister(first + offset); });
    munmap(first, bytes);
  });
  for_pinned_pieces(start, start, bytes, [&](int64_t offset, int64_t length) {
    cpu::run_kernel(kernels::Zero{.bytes = length, .out = Ref::at(memory.get() + offset)});
    check_allocation(cudaHostRegister(memory.get() + offset, length, cudaHostRegisterDefault), bytes, "pinned host");
    heartbeat();
  });
  return memory;
}

// On Grace Hopper the GPU's memory is a NUMA node, which Linux may have filled with file caches.
int64_t cached_on_gpu() {
  int ordinal = 0, configuration = cudaDeviceNumaConfigNone, node = 0;
  cudaGetDevice(&ordinal);
  // An early driver lacks the attribute, and the next launch would report that error as its own.
  if (cudaDeviceGetAttribute(&configuration, cudaDevAttrNumaConfig, ordinal) != cudaSuccess) cudaGetLastError();
  if (configuration == cudaDeviceNumaConfigNone) return 0;
  check(cudaDeviceGetAttribute(&node, cudaDevAttrNumaId, ordinal), "asking for the GPU's NUMA node");
  return cached_bytes(node);
}

// Dense, and in fp32 without tensor cores. A MIG slice has only a part of its card.
std::optional<double> data_sheet_rate(std::string_view name, DType type) {
  struct Card {
    std::string_view name;
    double fp32, bf16;
  };
  constexpr Card cards[] = {{"A100", 19.5e12, 312e12},   {"H100 PCIe", 51e12, 756e12}, {"H100 NVL", 60e12, 835e12},
                            {"H200 NVL", 60e12, 835e12}, {"H100", 67e12, 989e12},      {"H200", 67e12, 989e12}};
  if (name.find("MIG") != std::string_view::npos) return std::nullopt;
  for (const Card& card : cards) {
    if (name.find(card.name) != std::string_view::npos) return is_bf16(type) ? card.bf16 : card.fp32;
  }
  return std::nullopt;
}

struct HostLaunch {
  Kernel kernel;
  int threads;
  std::shared_ptr<std::atomic<int64_t>> finished;
};

// CUDA calls this on a thread of its own, and holds up the stream meanwhile.
void CUDART_CB run_on_host(void* data) noexcept {  // NOLINT(bugprone-exception-escape): nothing could catch it
  const std::unique_ptr<HostLaunch> launch(static_cast<HostLaunch*>(data));
  omp_set_num_threads(launch->threads);
  std::visit(
      []<class K>(const K& k) {
        if constexpr (!kernels::Windowed<K>) cpu::run_kernel(k);
      },
      launch->kernel);
  heartbeat();
  ++*launch->finished;
}

class CudaMarks final : public Marks {
 public:
  CudaMarks(std::shared_ptr<Queues> queues, int count, bool timed) : queues_(std::move(queues)), events_(count) {
    for (OwnedEvent& event : events_) event = make_event(timed ? cudaEventDefault : cudaEventDisableTiming);
  }

  void place(int mark, Stream stream) override {
    check(cudaEventRecord(events_.at(mark).get(), queues_->stream(stream)), "recording an event");
  }
  bool passed(int mark) override { return queues_->finished(cudaEventQuery(events_.at(mark).get())); }
  double seconds_between(int first, int second) const override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events_.at(first).get(), events_.at(second).get()), "reading a time");
    return milliseconds / 1e3;
  }

 private:
  std::shared_ptr<Queues> queues_;
  std::vector<OwnedEvent> events_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(const Target& target, int ranks_on_gpu, HostMemory host_memory)
      : target_(target),
        ranks_on_gpu_(ranks_on_gpu),
        host_memory_(std::move(host_memory)),
        properties_(current_properties()),
        limits_{properties_.multiProcessorCount, static_cast<int>(properties_.sharedMemPerBlockOptin)},
        attention_(capability(), target.deterministic) {
    forget_choices();
  }

  Target target() const override { return target_; }

  std::string description() const override {
    return fmt::format("{}, sm_{}, {}{}", static_cast<const char*>(properties_.name), capability(),
                       format_bytes(static_cast<int64_t>(properties_.totalGlobalMem)),
                       ranks_on_gpu_ > 1 ? fmt::format(", shared by {} ranks", ranks_on_gpu_) : "");
  }

  std::string name_on_node() const override {
    return fmt::format("{}, at PCI address {:04x}:{:02x}:{:02x}.0", description(), properties_.pciDomainID,
                       properties_.pciBusID, properties_.pciDeviceID);
  }

  std::string identity() const override {
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "asking for the driver's version");
    return fmt::format("{} {} {} {} {}", std::string_view(properties_.uuid.bytes, sizeof properties_.uuid.bytes),
                       driver, blas_version(), cudnn_version(), Job::world().size() > 1 ? nccl_version() : 0);
  }

  std::optional<double> peak_rate(DType type) const override {
    const std::optional<double> whole = data_sheet_rate(static_cast<const char*>(properties_.name), type);
    return whole ? std::optional(*whole / ranks_on_gpu_) : std::nullopt;
  }

  int64_t available_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the free memory");
    return std::min(static_cast<int64_t>(free) + cached_on_gpu(), static_cast<int64_t>(total)) / ranks_on_gpu_;
  }

  int64_t available_host_bytes() const override { return host_memory_.available_bytes(); }

  Allocation allocate(Pool pool, int64_t bytes) override {
    bytes = std::max(bytes, buffer_alignment);
    void* address = nullptr;
    if (pool == Pool::host && bytes > pinned_piece_bytes) return host_memory_.counted(pinned_in_pieces(bytes), bytes);
    if (pool == Pool::host) {
      check_allocation(cudaHostAlloc(&address, bytes, cudaHostAllocDefault), bytes, "pinned host");
      cpu::run_kernel(kernels::Zero{.bytes = bytes, .out = Ref::at(address)});
      return host_memory_.counted(owning(address, cudaFreeHost), bytes);
    }
    check_allocation(cudaMalloc(&address, bytes), bytes, "GPU");
    Allocation memory = owning(address, cudaFree);
    launch(kernels::Zero{.bytes = bytes, .out = Ref::at(address)}, compute_stream);
    synchronize();
    return memory;
  }

  void reserve(int streams, int events) override {
    if (streams > 0) queues_->stream(streams - 1);
    while (std::ssize(events_) < events) events_.push_back(make_event(cudaEventDisableTiming));
  }

  // A kernel's code is loaded at its first launch, which can deadlock while a collective is pending.
  std::optional<std::string> prepare(const Kernel& kernel) override {
    if (blas_.target_multiprocessors(queues_->pipeline_links > 0 ? free_multiprocessors() : 0)) forget_choices();
    cudaStream_t queue = queues_->stream(compute_stream);
    const auto plain = [&](const Kernel& own) { launch_on_gpu(own, queue, limits_, blas_, cudnn_); };
    auto choice = std::visit(Overloaded{[&](const kernels::Matmul& k) { return prepare_matmul(k, queue); },
                                        [&](const kernels::FusedMatmul& k) { return prepare_fused(k, queue, plain); },
                                        [&](const kernels::Fp8Matmul& k) { return prepare_fp8(k, queue); },
                                        [&](const auto&) { return attention_.prepare(kernel, queue, plain); }},
                             kernel);
    if (std::holds_alternative<kernels::GroupedMatmul>(kernel) && !groups_in_cutlass(kernel))
      choice = "the experts' products run in a slow kernel; the fast one needs CUTLASS, bf16 and widths that 8 divides";
    const int64_t refusals = cudnn_.refusals();
    launch(kernel, compute_stream);
    synchronize();
    if (cudnn_.refusals() > refusals)
      return fmt::format("cuDNN has no algorithm for {}, so a slow kernel runs it", describe(kernel));
    return choice;
  }

  std::string fast_path(const Kernel& kernel) override {
    if (groups_in_cutlass(kernel)) return grouped_gemm_path;
    if (const auto* gemm = std::get_if<kernels::Matmul>(&kernel)) return blas_.path_of(gemm_of(*gemm));
    if (const auto* batch = std::get_if<kernels::BatchedMatmul>(&kernel)) return blas_.path_of(gemm_of(*batch));
    if (const auto* fused = std::get_if<kernels::FusedMatmul>(&kernel))
      return blas_.path_of(library_fuses(*fused) ? gemm_of(*fused) : gemm_of(fused->product()));
    if (const auto* narrow = std::get_if<kernels::Fp8Matmul>(&kernel)) {
      const Gemm native = gemm_of(*narrow);
      return blas_.path_of(blas_.algorithms(native) > 0 ? native : WidenedBands(*narrow).product(0, 0));
    }
    const bool windowed = std::visit([]<class K>(const K&) { return kernels::Windowed<K>; }, kernel);
    return windowed ? cudnn_.last_path() : attention_.path_of(kernel);
  }

  std::set<std::string> slow_paths() const override { return tuner_.slow_paths(); }

  void avoid(const std::set<std::string>& paths) override {
    avoids_grouped_gemm_ = paths.contains(grouped_gemm_path);
    blas_.avoid(paths);
    forget_choices();
    cudnn_.avoid(paths);
    attention_.avoid(paths);
  }

  std::unique_ptr<Communicator> connect(const Job& group, CommunicatorUse use) override {
    return connect_nccl(group, use, queues_);
  }

  std::unique_ptr<Marks> make_marks(int count, bool timed) override {
    return std::make_unique<CudaMarks>(queues_, count, timed);
  }

  void launch(const Kernel& kernel, Stream stream) override {
    cudaStream_t queue = queues_->stream(stream);
    if (stream == host_stream) return launch_on_host(kernel, queue);
    if (groups_in_cutlass(kernel))
      return queue_grouped_gemm(std::get<kernels::GroupedMatmul>(kernel), free_multiprocessors(), queue);
    if (!attention_.launch(kernel, queue) && !gated_.launch(kernel, queue))
      launch_on_gpu(kernel, queue, limits_, blas_, cudnn_);
  }

  void copy(void* to, const void* from, int64_t bytes, Stream stream) override {
    for_pinned_pieces(to, from, bytes, [&](int64_t offset, int64_t length) {
      check(cudaMemcpyAsync(static_cast<char*>(to) + offset, static_cast<const char*>(from) + offset, length,
                            cudaMemcpyDefault, queues_->stream(stream)),
            "copying");
    });
  }

  void record(int event, Stream stream) override {
    check(cudaEventRecord(events_.at(event).get(), queues_->stream(stream)), "recording an event");
  }

  void wait(int event, Stream stream) override {
    check(cudaStreamWaitEvent(queues_->stream(stream), events_.at(event).get()), "waiting for an event");
  }

  void synchronize() override {
    queues_->synchronize();
    // CUDA describes a stream as idle while its host function runs.
    while (*host_launches_finished_ < host_launches_) std::this_thread::yield();
  }

 private:
  int capability() const { return properties_.major * 10 + properties_.minor; }

  void launch_on_host(const Kernel& kernel, cudaStream_t queue) {
    // The main thread spins while it waits for the GPU, and would hold up a team that shared its core.
    auto launch =
        std::make_unique<HostLaunch>(HostLaunch{kernel, std::max(target_.threads - 1, 1), host_launches_finished_});
    check(cudaLaunchHostFunc(queue, run_on_host, launch.get()), "queueing work for the host");
    static_cast<void>(launch.release());  // NOLINT(bugprone-unused-return-value): run_on_host owns it now
    ++host_launches_;
  }

  // Products that start a block on every multiprocessor would need two waves beside a receive that waits.
  int free_multiprocessors() const {
    return limits_.multiprocessors - queues_->pipeline_links * multiprocessors_of_link;
  }

  bool groups_in_cutlass(const Kernel& kernel) const {
    const auto* grouped = std::get_if<kernels::GroupedMatmul>(&kernel);
    return grouped != nullptr && !avoids_grouped_gemm_ && suits_grouped_gemm(*grouped);
  }

  void forget_choices() {
    tuner_.forget();
    gated_.reset(free_multiprocessors());
  }

  bool library_fuses(const kernels::FusedMatmul& kernel) {
    return !kernel.is_gated() && blas_.algorithms(gemm_of(kernel)) > 0;
  }

  std::optional<std::string> prepare_fused(const kernels::FusedMatmul& kernel, cudaStream_t queue,
                                           const Launch& plain) {
    if (library_fuses(kernel)) {
      // A first launch widens a residual's bias.
      tuner_.tune(kernel, gemm_of(kernel), queue, [&] { plain(kernel); });
      tuner_.time_epilogue(kernel, queue, plain);
      return std::nullopt;
    }
    auto remark = prepare_matmul(kernel.product(), queue);
    gated_.prepare(kernel, queue, plain);
    if (!gated_.is_admitted(kernel)) return remark;
    return fmt::format("{} is fused into its product by CUTLASS",
                       kernel.keeps_product() ? "swiglu" : "swiglu_backward");
  }

  std::optional<std::string> prepare_fp8(const kernels::Fp8Matmul& kernel, cudaStream_t queue) {
    tuner_.tune(kernel, gemm_of(kernel), queue);
    if (blas_.algorithms(gemm_of(kernel)) > 0) return "fp8 products run on the tensor cores in 8 bits";
    return "some fp8 products are widened, and are slower than bf16's: cuBLASLt has no sound algorithm for them here";
  }

  std::optional<std::string> prepare_matmul(const kernels::Matmul& kernel, cudaStream_t queue) {
    const Gemm gemm = gemm_of(kernel);
    tuner_.tune(kernel, gemm, queue);
    if (blas_.algorithms(gemm) > 0) return std::nullopt;
    return fmt::format("cuBLASLt has no algorithm for a {} product with m, n, k = {}, {}, {}, so a slow kernel runs it",
                       name_of(kernel.in_type), kernel.m, kernel.n, kernel.k);
  }

  Target target_;
  int ranks_on_gpu_;
  HostMemory host_memory_;
  cudaDeviceProp properties_;
  GpuLimits limits_;
  std::shared_ptr<Queues> queues_ = std::make_shared<Queues>();
  std::vector<OwnedEvent> events_;
  int64_t host_launches_ = 0;
  std::shared_ptr<std::atomic<int64_t>> host_launches_finished_ = std::make_shared<std::atomic<int64_t>>(0);
  Blas blas_;
  GemmTuner tuner_{blas_, target_.deterministic};
  GatedProducts gated_{blas_, tuner_, capability()};
  CudnnWindows cudnn_{target_.deterministic};
  FusedAttention attention_;
  bool avoids_grouped_gemm_ = false;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(const Target& target, int ranks_on_gpu, const HostMemory& host_memory) {
  return std::make_unique<CudaDevice>(target, ranks_on_gpu, host_memory);
}

}  // namespace tessera::cuda
