#include "tessera/selftest/communication_check.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "check_operands.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/device/reference.hpp"
#include "tessera/program/print.hpp"

namespace tessera {
namespace {

using check::Bytes;

// Small whole numbers, which every type holds and adds exactly.
double value_at(int rank, int64_t index) {
  return static_cast<double>((index * 7 + index / 251 + int64_t{rank} * 13) % 251);
}

// One rank's memory before and after the operation. Regions have guard zones between them.
struct Memory {
  DType type;
  Bytes before = check::poison(0, buffer_alignment);
  Bytes after = before;

  int64_t add_region(int64_t count) {
    const int64_t start = std::ssize(before);
    const Bytes region = check::poison(0, round_up(count * size_of(type), buffer_alignment) + buffer_alignment);
    for (Bytes* image : {&before, &after}) image->insert(image->end(), region.begin(), region.end());
    return start;
  }
  void give(int64_t offset, int64_t count, const std::function<double(int64_t)>& value) {
    expect(offset, count, value);
    std::memcpy(&before[offset], &after[offset], count * size_of(type));
  }
  void expect(int64_t offset, int64_t count, const std::function<double(int64_t)>& value) {
    const HostArray array(&after[offset], type);
    for (int64_t i = 0; i < count; ++i) array.set(i, value(i));
  }
};

using Operation = std::function<void(Communicator&, std::byte* base, Stream)>;

// bf16 holds whole numbers only up to 256, so the terms of its sums are smaller.
double term_at(DType type, int rank, int size, int64_t index) {
  if (type != DType::bf16) return value_at(rank, index);
  return rank < 256 ? std::fmod(value_at(rank, index), std::floor(256.0 / std::min(size, 256)) + 1) : 0;
}

Operation lay_out_collective(Memory& memory, const CommunicationCase& test, CollectiveKind kind, int rank, int size) {
  const bool gathers = kind == CollectiveKind::all_gather, scatters = kind == CollectiveKind::reduce_scatter;
  const bool transposes = kind == CollectiveKind::all_to_all, moves = !is_reduction(kind);
  const int64_t in_count = test.count * (scatters || transposes ? size : 1),
                out_count = test.count * (gathers || transposes ? size : 1);
  int64_t in = memory.add_region(std::max(in_count, out_count));
  int64_t out = test.in_place ? in : memory.add_region(out_count);
  if (test.in_place && (gathers || scatters)) (gathers ? in : out) += rank * test.count * size_of(test.type);
  memory.give(in, in_count, [&](int64_t i) { return moves ? value_at(rank, i) : term_at(test.type, rank, size, i); });
  const int64_t own_part = scatters || transposes ? rank * test.count : 0;
  memory.expect(out, out_count, [&](int64_t i) {
    if (is_shift(kind)) return value_at((rank + (kind == CollectiveKind::shift_up ? size - 1 : 1)) % size, i);
    if (moves) return value_at(static_cast<int>(i / test.count), own_part + i % test.count);
    double sum = 0;
    for (int member = 0; member < size; ++member) sum += term_at(test.type, member, size, own_part + i);
    return sum;
  });
  return [=](Communicator& communicator, std::byte* base, Stream stream) {
    communicator.collective(kind, test.type, test.count, base + in, base + out, stream);
  };
}

Operation lay_out_exchange(Memory& memory, const CommunicationCase& test, int rank, int size) {
  std::vector<Message> messages;
  const auto add = [&](bool send, int step, int64_t serial) {
    const int peer = (rank + (send ? step : -step) + size) % size;
    const int64_t count = test.count + serial, offset = memory.add_region(count);
    if (send) memory.give(offset, count, [&](int64_t i) { return value_at(rank, i + serial); });
    if (!send) memory.expect(offset, count, [&](int64_t i) { return value_at(peer, i + serial); });
    messages.push_back({send, peer, {.slot = 0, .offset = offset}, count * size_of(test.type)});
  };
  if (test.pattern == MessagePattern::one_way) {
    if (rank % 2 == 1 || rank + 1 < size) add(rank % 2 == 0, 1, 0);
  } else {
    for (int serial = 0; serial < (test.pattern == MessagePattern::ring ? 1 : 4); ++serial) {
      for (const bool send : {true, false}) add(send, serial % 2 == 0 ? 1 : -1, serial);
    }
  }
  return [messages](Communicator& communicator, std::byte* base, Stream stream) mutable {
    for (Message& message : messages) message.data = Ref::at(base + message.data.offset);
    if (!messages.empty()) communicator.exchange(messages, stream);
  };
}

bool possible(CollectiveKind kind, DType type, bool in_place) {
  if (kind == CollectiveKind::all_to_all || is_shift(kind)) return !in_place;
  return kind == CollectiveKind::all_gather || type != DType::i32;
}

void compare(DType type, std::byte* found, Bytes& expected) {
  const auto differs = std::mismatch(expected.begin(), expected.end(), found).first;
  if (differs == expected.end()) return;
  const int64_t element = (differs - expected.begin()) / size_of(type);
  fail("element {} of the memory is {}, not {}", element, HostArray(found, type)[element],
       HostArray(expected.data(), type)[element]);
}

}  // namespace

std::string_view CommunicationCase::family() const { return kind ? name_of(*kind) : "exchange"; }

std::string CommunicationCase::name() const {
  const char* two_sided = pattern == MessagePattern::ring ? ", ring" : ", both ways";
  const char* messages = pattern == MessagePattern::one_way ? ", one way" : two_sided;
  return fmt::format("{} {} {}{}{}", family(), count, name_of(type), kind ? "" : messages,
                     in_place ? ", in place" : "");
}

std::vector<CommunicationCase> communication_cases(CaseSizes sizes) {
  if (sizes == CaseSizes::huge) return {};
  std::vector<CommunicationCase> cases;
  for (const int64_t count :
       sizes == CaseSizes::awkward ? std::vector<int64_t>{1, 7, 1024, 20011} : std::vector<int64_t>{3'000'017}) {
    for (const bool in_place : {false, true}) {
      for (const DType type : {DType::f32, DType::f64, DType::bf16, DType::i32}) {
        for (const auto kind : {CollectiveKind::all_reduce, CollectiveKind::reduce_scatter, CollectiveKind::all_gather,
                                CollectiveKind::all_to_all, CollectiveKind::shift_up, CollectiveKind::shift_down}) {
          if (!possible(kind, type, in_place)) continue;
          cases.push_back({.kind = kind, .type = type, .count = count, .in_place = in_place});
        }
      }
    }
    for (const auto pattern : {MessagePattern::one_way, MessagePattern::ring, MessagePattern::both_ways}) {
      cases.push_back({.pattern = pattern, .type = DType::bf16, .count = count});
    }
  }
  return cases;
}

CheckResult check_communication(Device& device, Communicator& communicator, const Job& group, Stream stream,
                                const CommunicationCase& test) {
  if (!test.kind && group.size() == 1) return {Verdict::skipped, 0, "an exchange needs two ranks"};
  Memory memory{test.type};
  Operation operation;
  Allocation on_device, on_host;
  try {
    group.agree([&] {
      operation = test.kind ? lay_out_collective(memory, test, *test.kind, group.rank(), group.size())
                            : lay_out_exchange(memory, test, group.rank(), group.size());
      device.reserve(stream + 1, 2);
      on_device = device.allocate(Pool::device, std::ssize(memory.before));
      on_host = device.allocate(Pool::host, std::ssize(memory.before));
    });
  } catch (const std::exception& error) {
    return {Verdict::failed, 0, error.what()};
  }
  try {
    std::ranges::copy(memory.before, on_host.get());
    device.copy(on_device.get(), on_host.get(), std::ssize(memory.before), to_device_stream);
    device.record(0, to_device_stream);
    device.wait(0, stream);
    operation(communicator, on_device.get(), stream);
    device.record(1, stream);
    device.wait(1, to_host_stream);
    device.copy(on_host.get(), on_device.get(), std::ssize(memory.before), to_host_stream);
    device.synchronize();
  } catch (const Error& error) {  // The peers may still be inside it, so this rank must end the job.
    fail("the collective {} failed on {}: {}", test.name(), device.name_on_node(), error.what());
  }
  try {
    compare(test.type, on_host.get(), memory.after);
  } catch (const Error& error) {
    return {Verdict::failed, 0, error.what()};
  }
  return {};
}

}  // namespace tessera
