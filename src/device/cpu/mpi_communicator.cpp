#include "mpi_communicator.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "parallel.hpp"
#include "tessera/comm/mpi_handle.hpp"
#include "tessera/core/arithmetic.hpp"

namespace tessera::cpu {
namespace {

// Calls move(byte offset, elements) for pieces of at most `limit` bytes, or of one element.
template <class Move>
void in_pieces(int64_t count, int64_t element_bytes, int64_t limit, const Move& move) {
  const int64_t piece = std::max<int64_t>(limit / element_bytes, 1);
  for (int64_t first = 0; first < count; first += piece) {
    move(first * element_bytes, static_cast<int>(std::min(piece, count - first)));
  }
}

constexpr int64_t cached_piece_bytes = 256 << 10;
constexpr int summing_tag = 2;  // The program's messages have tag 0, and the job's have 1.

template <class T>
void add_as(int64_t count, const void* first, const void* second, void* sums) {
  using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
  const auto add_one = [a = static_cast<const T*>(first), b = static_cast<const T*>(second),
                        out = static_cast<T*>(sums)](int64_t i) { out[i] = T(Wide(a[i]) + Wide(b[i])); };
  run_part([&](int64_t) { for_lanes(count, add_one); }, 0);
}

void add(DType type, int64_t count, const void* first, const void* second, void* sums) {
  if (type == DType::f64) return add_as<double>(count, first, second, sums);
  if (type == DType::i32) fail("ranks cannot sum {} values", name_of(type));
  with_real_type(type, [&]<class T>(T) { add_as<T>(count, first, second, sums); });
}

// NOLINTNEXTLINE(readability-non-const-parameter): MPI fixes the signature.
void add_bf16(void* terms, void* sums, int* count, MPI_Datatype*) { add(DType::bf16, *count, terms, sums, sums); }

struct Summation {
  MPI_Datatype type;
  MPI_Op operation;
};

Summation summation_of(DType type) {
  if (type == DType::f32) return {MPI_FLOAT, MPI_SUM};
  if (type == DType::f64) return {MPI_DOUBLE, MPI_SUM};
  if (type != DType::bf16) fail("ranks cannot sum {} values", name_of(type));
  // It commutes exactly, even for NaNs, so two members that add each other's values get the same bits.
  static MPI_Op bf16_sum = [] {
    MPI_Op operation = MPI_OP_NULL;
    MPI_Op_create(add_bf16, 1, &operation);
    return operation;
  }();
  return {MPI_UINT16_T, bf16_sum};
}

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(const Job& group, std::shared_ptr<PendingMessages> pending, int64_t piece_bytes)
      : group_(group), pending_(std::move(pending)), piece_bytes_(piece_bytes) {}

  void collective(CollectiveKind kind, DType type, int64_t count, const void* in, void* out, Stream stream) override {
    pending_->complete(pending_->end_of(stream));
    const auto* from = static_cast<const std::byte*>(in);
    auto* to = static_cast<std::byte*>(out);
    switch (kind) {
      case CollectiveKind::all_reduce: return all_reduce(type, count, from, to);
      case CollectiveKind::reduce_scatter: return reduce_scatter(type, count, from, to);
      case CollectiveKind::all_gather: return all_gather(count * size_of(type), from, to);
      case CollectiveKind::all_to_all:
      case CollectiveKind::shift_up:
      case CollectiveKind::shift_down: return permute(kind, count * size_of(type), from, to, stream);
    }
  }

  void exchange(std::span<const Message> messages, Stream stream) override {
    for (const Message& message : messages) pending_->make_way_for(message);
    for (const Message& message : messages) {
      in_pieces(message.bytes, 1, piece_bytes_, [&](int64_t offset, int bytes) {
        pending_->post({message.send, message.peer, Ref::at(message.data.as<std::byte>() + offset), bytes}, handle(),
                       stream);
      });
    }
    pending_->poll();
  }

 private:
  MPI_Comm handle() const { return group_.handle().communicator; }

  void all_reduce(DType type, int64_t count, const std::byte* in, std::byte* out) const {
    const Summation sum = summation_of(type);
    in_pieces(count, size_of(type), piece_bytes_, [&](int64_t offset, int elements) {
      MPI_Allreduce(in == out ? MPI_IN_PLACE : in + offset, out + offset, elements, sum.type, sum.operation, handle());
    });
  }

  // Each member gets its part of every other's values directly, and adds it while it is in the cache. Open MPI's own
  // collective would allocate, and copy all values several times.
  void reduce_scatter(DType type, int64_t count, const std::byte* in, std::byte* out) {
    const int members = group_.size(), own = group_.rank();
    const auto part_of = [&](int member) { return in + member * count * size_of(type); };
    if (members == 1) std::memmove(out, in, count * size_of(type));
    in_pieces(count, size_of(type), std::min(piece_bytes_, cached_piece_bytes), [&](int64_t offset, int elements) {
      const int bytes = elements * static_cast<int>(size_of(type));
      staging_.resize(std::max<size_t>(staging_.size(), bytes));
      for (int distance = 1; distance < members; ++distance) {
        const int receiver = (own + distance) % members, sender = (own + members - distance) % members;
        MPI_Sendrecv(part_of(receiver) + offset, bytes, MPI_BYTE, receiver, summing_tag, staging_.data(), bytes,
                     MPI_BYTE, sender, summing_tag, handle(), MPI_STATUS_IGNORE);
        add(type, elements, (distance == 1 ? part_of(own) : out) + offset, staging_.data(), out + offset);
      }
    });
  }

  void all_gather(int64_t part_bytes, const std::byte* in, std::byte* out) const {
    std::byte* own = out + group_.rank() * part_bytes;
    if (in != own) std::memcpy(own, in, part_bytes);
    in_pieces(part_bytes, 1, piece_bytes_, [&](int64_t offset, int bytes) {
      // The members' pieces lie a whole part apart.
      MPI_Datatype piece = MPI_DATATYPE_NULL;
      MPI_Datatype spaced = MPI_DATATYPE_NULL;
      MPI_Type_contiguous(bytes, MPI_BYTE, &piece);
      MPI_Type_create_resized(piece, 0, part_bytes, &spaced);
      MPI_Type_commit(&spaced);
      MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out + offset, 1, spaced, handle());
      MPI_Type_free(&spaced);
      MPI_Type_free(&piece);
    });
  }

  void permute(CollectiveKind kind, int64_t part_bytes, const std::byte* in, std::byte* out, Stream stream) {
    exchange(messages_of(kind, part_bytes, {.position = group_.rank(), .size = group_.size()}, in, out), stream);
    pending_->complete(pending_->end_of(stream));
  }

  Job group_;
  std::shared_ptr<PendingMessages> pending_;
  int64_t piece_bytes_;
  std::vector<std::byte> staging_;
};

}  // namespace

std::unique_ptr<Communicator> connect_mpi(const Job& group, std::shared_ptr<PendingMessages> pending,
                                          int64_t piece_bytes) {
  return std::make_unique<MpiCommunicator>(group, std::move(pending), piece_bytes);
}

}  // namespace tessera::cpu
