#include "nccl_communicator.hpp"

#include <cstring>
#include <thread>

#include "shared_library.hpp"

namespace tessera::cuda {
namespace {

// The first that orders the launches of several communicators by itself.
constexpr int oldest_version = NCCL_VERSION(2, 26, 0);

struct Api {
  SharedLibrary library{fmt::format("libnccl.so.{}", NCCL_MAJOR)};
  TESSERA_IMPORT(ncclAllGather);
  TESSERA_IMPORT(ncclAllReduce);
  TESSERA_IMPORT(ncclCommDestroy);
  TESSERA_IMPORT(ncclCommGetAsyncError);
  TESSERA_IMPORT(ncclCommInitRankConfig);
  TESSERA_IMPORT(ncclGetErrorString);
  TESSERA_IMPORT(ncclGetLastError);
  TESSERA_IMPORT(ncclGetUniqueId);
  TESSERA_IMPORT(ncclGetVersion);
  TESSERA_IMPORT(ncclGroupEnd);
  TESSERA_IMPORT(ncclGroupStart);
  TESSERA_IMPORT(ncclRecv);
  TESSERA_IMPORT(ncclReduceScatter);
  TESSERA_IMPORT(ncclSend);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check(ncclResult_t result, const char* doing) {
  if (result == ncclSuccess) return;
  fail("NCCL failed while {}: {}. {}", doing, api().ncclGetErrorString(result), api().ncclGetLastError(nullptr));
}

ncclDataType_t nccl_type(DType type) {
  switch (type) {
    case DType::f32: return ncclFloat32;
    case DType::bf16: return ncclBfloat16;
    case DType::f64: return ncclFloat64;
    case DType::i32: return ncclInt32;
    case DType::e4m3: break;
  }
  fail("NCCL has no type for {}", static_cast<int>(type));
}

ncclUniqueId share_id(const Job& group) {
  ncclUniqueId id{};
  try {
    group.agree([&] {
      load_nccl();
      if (group.rank() == 0) check(api().ncclGetUniqueId(&id), "naming a communicator");
    });
  } catch (const SharedError& error) {
    throw Error(error.status(), error.what());  // The ranks outside the group know nothing of it.
  }
  std::string bytes(id.internal, sizeof id.internal);
  group.broadcast(bytes);
  std::memcpy(id.internal, bytes.data(), sizeof id.internal);
  return id;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const Job& group, CommunicatorUse use, std::shared_ptr<Queues> queues)
      : queues_(std::move(queues)),
        member_{.position = group.rank(), .size = group.size()},
        links_(use == CommunicatorUse::pipeline_messages ? 1 : 0) {
    const ncclUniqueId id = share_id(group);
    note_communicator();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    if (links_ > 0) config.minCTAs = 1, config.maxCTAs = multiprocessors_of_link;
    check(api().ncclCommInitRankConfig(&communicator_, group.size(), id, group.rank(), &config),
          "connecting the ranks");
    queues_->communicators.push_back(communicator_);
    queues_->pipeline_links += links_;
  }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  ~NcclCommunicator() override {
    std::erase(queues_->communicators, communicator_);
    queues_->pipeline_links -= links_;
    if (may_wait_for_gpu()) api().ncclCommDestroy(communicator_);
  }

  void collective(CollectiveKind kind, DType type, int64_t count, const void* in, void* out, Stream stream) override {
    cudaStream_t queue = queues_->stream(stream);
    const ncclDataType_t element = nccl_type(type);
    switch (kind) {
      case CollectiveKind::all_reduce:
        return check(api().ncclAllReduce(in, out, count, element, ncclSum, communicator_, queue), "all-reducing");
      case CollectiveKind::reduce_scatter:
        return check(api().ncclReduceScatter(in, out, count, element, ncclSum, communicator_, queue), "scattering");
      case CollectiveKind::all_gather:
        return check(api().ncclAllGather(in, out, count, element, communicator_, queue), "gathering");
      case CollectiveKind::all_to_all:
      case CollectiveKind::shift_up:
      case CollectiveKind::shift_down:
        return exchange(messages_of(kind, count * size_of(type), member_, in, out), stream);
    }
  }

  void exchange(std::span<const Message> messages, Stream stream) override {
    cudaStream_t queue = queues_->stream(stream);
    check(api().ncclGroupStart(), "exchanging messages");
    for (const Message& m : messages) {
      check(m.send ? api().ncclSend(m.data.address, m.bytes, ncclUint8, m.peer, communicator_, queue)
                   : api().ncclRecv(m.data.address, m.bytes, ncclUint8, m.peer, communicator_, queue),
            "exchanging messages");
    }
    check(api().ncclGroupEnd(), "exchanging messages");
  }

 private:
  std::shared_ptr<Queues> queues_;
  Membership member_;
  int links_;
  ncclComm_t communicator_ = nullptr;
};

void check_for_errors(ncclComm_t communicator) {
  ncclResult_t pending = ncclSuccess;
  check(api().ncclCommGetAsyncError(communicator, &pending), "asking for errors");
  check(pending, "communicating");
}

}  // namespace

cudaStream_t Queues::stream(Stream number) {
  while (std::ssize(streams) <= number) {
    // A collective's few blocks must not queue behind a GEMM's many, since other ranks wait for them.
    streams.push_back(make_stream(std::ssize(streams) >= communicator_stream(0)));
  }
  return streams[number].get();
}

bool Queues::finished(cudaError_t queried) const {
  if (queried == cudaErrorNotReady) {
    cudaGetLastError();  // So that the next launch cannot take it for its own.
    for (ncclComm_t communicator : communicators) check_for_errors(communicator);
    return false;
  }
  cuda::check(queried, "running the queued work");
  return true;
}

void Queues::synchronize() const {
  for (const OwnedStream& stream : streams) {
    while (!finished(cudaStreamQuery(stream.get()))) std::this_thread::yield();
  }
}

int nccl_version() {
  int version = 0;
  check(api().ncclGetVersion(&version), "asking for its version");
  return version;
}

void load_nccl() {
  const int version = nccl_version();
  if (version >= oldest_version) return;
  refuse("NCCL {}.{} is too old: several ranks need 2.26 or newer. Put a newer one first on LD_LIBRARY_PATH",
         version / 10000, version / 100 % 100);
}

std::unique_ptr<Communicator> connect_nccl(const Job& group, CommunicatorUse use, std::shared_ptr<Queues> queues) {
  return std::make_unique<NcclCommunicator>(group, use, std::move(queues));
}

}  // namespace tessera::cuda
