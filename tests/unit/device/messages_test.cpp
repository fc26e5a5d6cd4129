#include <array>
#include <chrono>
#include <cmath>
#include <thread>

#include "catch.hpp"
#include "device/back_ends.hpp"
#include "tessera/core/progress.hpp"

using namespace tessera;

// A system test runs these on three ranks. Those tagged [.] need them.
namespace {

constexpr Stream line = communicator_stream(0), other_line = communicator_stream(1);

struct Ranks {
  const Job& job = Job::world();
  std::unique_ptr<Device> device = open_cpu_device({}, job);
  std::unique_ptr<Communicator> communicator = device->connect(job, CommunicatorUse::pipeline_messages);

  void post(bool send, int peer, float& value, Stream stream = line) const {
    communicator->exchange(std::array{Message{send, peer, Ref::at(&value), sizeof value}}, stream);
  }
};

}  // namespace

TEST_CASE("a receive holds up only what waits for it", "[.][ranks]") {
  const Ranks ranks;
  Device& device = *ranks.device;
  device.reserve(other_line + 1, 3);
  const auto marks = device.make_marks(1, false);
  float value = ranks.job.rank() == 1 ? 7 : 0;
  if (ranks.job.rank() == 0) {
    device.record(0, line);
    ranks.post(false, 1, value);
    marks->place(0, line);
    device.record(1, line);
    device.record(2, other_line);
    for (const int event : {0, 2}) device.wait(event, compute_stream);
    float unrelated = 1;
    device.launch(kernels::Zero{sizeof unrelated, Ref::at(&unrelated)}, compute_stream);
    CHECK(unrelated == 0);
    CHECK(!marks->passed(0));
  }
  ranks.job.barrier();
  if (ranks.job.rank() == 1) ranks.post(true, 0, value);
  if (ranks.job.rank() == 0) device.wait(1, compute_stream);
  CHECK(value == (ranks.job.rank() <= 1 ? 7 : 0));
  device.synchronize();
}

TEST_CASE("a stream's work follows its messages, and a message those whose bytes it uses", "[.][ranks]") {
  const Ranks ranks;
  const int rank = ranks.job.rank();
  float value = rank == 0 ? 7 : 0, copied = 0;
  if (rank == 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));  // So that the others are ahead.
  if (rank > 0) ranks.post(false, rank - 1, value);
  if (rank + 1 < ranks.job.size()) ranks.post(true, rank + 1, value);
  ranks.device->copy(&copied, &value, sizeof value, line);
  CHECK(copied == 7);
}

TEST_CASE("a bf16 sum that must round gives every rank the same bits", "[device][ranks]") {
  const Ranks ranks;
  const auto term = [](int rank, int64_t i) { return BFloat16(std::exp(std::sin(static_cast<float>(i + 99 * rank)))); };
  for (const int64_t count : {5, 200'003}) {  // MPI picks its algorithm by the size.
    std::vector<BFloat16> sums(count);
    for (int64_t i = 0; i < count; ++i) sums[i] = term(ranks.job.rank(), i);
    ranks.communicator->collective(CollectiveKind::all_reduce, DType::bf16, count, sums.data(), sums.data(), line);
    float worst = 0;
    for (int64_t i = 0; i < count; ++i) {
      float exact = 0;
      for (int rank = 0; rank < ranks.job.size(); ++rank) exact += float(term(rank, i));
      worst = std::max(worst, std::abs(float(sums[i]) / exact - 1));
    }
    CHECK(worst <= static_cast<float>(ranks.job.size() - 1) / 256);  // Half a unit in the last place for each addition.
    const std::string bits(reinterpret_cast<const char*>(sums.data()), count * sizeof(BFloat16));
    CHECK(std::ranges::count(ranks.job.gather_all(bits), bits) == ranks.job.size());
  }
}

TEST_CASE("ranks that wait in an agreement have heartbeats only if the rank at work has", "[.][ranks]") {
  const Job& job = Job::world();
  const auto beats_while_first_rank_works = [&](bool advancing) {
    const uint64_t before = current_progress().beats;
    job.on_first_rank([&] {
      for (int turn = 0; turn < 30; ++turn) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
        if (advancing) heartbeat();
      }
    });
    return current_progress().beats - before;
  };
  CHECK(beats_while_first_rank_works(false) == 1);  // For the end of its own part.
  CHECK(beats_while_first_rank_works(true) > 1);
}

TEST_CASE("ranks on one host name its lowest rank", "[device][ranks]") {
  const Job& job = Job::world();
  CHECK(job.nodes() == std::vector<int>(job.size(), 0));
}
