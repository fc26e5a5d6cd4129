#include "tessera/checkpoint/background_saves.hpp"

#include <sys/mman.h>

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "checkpoint_file.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/stopwatch.hpp"

namespace tessera {
namespace {

using namespace std::chrono_literals;

// In huge pages, it takes far fewer page faults.
float* allocate_snapshot(int64_t bytes) {
  constexpr int64_t huge_page = 2 * MiB;
  const int64_t length = round_up(bytes + 1, huge_page);
  void* memory = std::aligned_alloc(huge_page, length);
  if (memory == nullptr)
    fail("cannot allocate {} for a snapshot; set checkpoint.background = false", format_bytes(bytes));
  if (bytes >= huge_page) madvise(memory, length, MADV_HUGEPAGE);
  return static_cast<float*>(memory);
}

// Gives the seconds that it took.
std::future<double> in_background(std::function<void()> work) {
  return std::async(std::launch::async, [work = std::move(work)] {
    const Stopwatch watch;
    work();
    return watch.seconds();
  });
}

// The other ranks see only this thread's heartbeats, so it repeats those of the one that it waits for.
double result_of(std::future<double>& work) {
  for (uint64_t seen = 0; work.wait_for(20ms) != std::future_status::ready; seen = current_progress().beats) {
    if (current_progress().beats != seen) heartbeat();
  }
  return work.get();
}

}  // namespace

// The thread first writes. Once all ranks' have, it reads back, since one node can spoil what another wrote.
struct BackgroundSaves::Pending {
  StepSave save;
  StateSubset state;
  std::vector<std::pair<StateBlock, std::span<float>>> blocks;
  std::unique_ptr<CheckpointWriter> writer;
  std::unique_ptr<CheckpointReader> reader;
  FinishedSave times;
  std::future<double> work;  // Last, so that its thread ends before what it uses is destroyed.
};

BackgroundSaves::BackgroundSaves(std::filesystem::path run_directory, const StateShards& state, const Job& job,
                                 std::function<void()> require_claim)
    : run_directory_(std::move(run_directory)),
      state_(state),
      job_(job),
      require_claim_(std::move(require_claim)),
      snapshot_bytes_(4 * gathered_elements(without_base(state), usual_block_bytes / 4, job)),
      snapshot_(nullptr, std::free) {}

BackgroundSaves::~BackgroundSaves() = default;

void BackgroundSaves::allocate() {
  job_.agree([&] { snapshot_.reset(allocate_snapshot(snapshot_bytes_)); });
  mapping_ = in_background([this] { std::memset(snapshot_.get(), 0, snapshot_bytes_); });
}

void BackgroundSaves::start(const CheckpointHeader& header, Retention keep, const Stopwatch& watch) {
  auto own = std::make_unique<Pending>(
      Pending{StepSave(run_directory_, header, keep, job_, require_claim_), without_base(state_)});
  own->save.attempt([&] {
    if (mapping_.valid()) mapping_.get();
    own->writer = std::make_unique<CheckpointWriter>(own->save.partial_file(), own->save.header(), own->state, job_);
    float* next = snapshot_.get();
    gather_blocks(
        own->state, usual_block_bytes / 4, job_,
        [&](const StateBlock& block, std::span<float> values) {
          own->blocks.emplace_back(block, values);
          heartbeat();
        },
        [&](const StateBlock& block) {
          return std::span(std::exchange(next, next + block.elements.size()), block.elements.size());
        });
  });
  own->times.seconds = own->times.wait_seconds = watch.seconds();
  own->work = in_background([&pending = *own] {
    for (const auto& [block, values] : pending.blocks) pending.writer->write(block, values);
    pending.writer->sync();
  });
  pending_ = std::move(own);
}

std::optional<FinishedSave> BackgroundSaves::advance(bool wait) {
  while (pending_) {
    if (job_.minimum(wait || pending_->work.wait_for(0s) == std::future_status::ready ? 1 : 0) == 0) break;
    std::unique_ptr<Pending> own = std::move(pending_);  // After an error nothing is pending.
    const Stopwatch held;
    double worked = 0;
    own->save.attempt([&] { job_.agree([&] { worked = result_of(own->work); }); });
    own->times.seconds -= static_cast<double>(job_.minimum(std::llround(-1e6 * worked))) / 1e6;
    const Stopwatch watch;
    if (own->reader) {
      own->reader.reset();
      own->times.file = own->save.commit();
    } else {
      own->save.attempt([&] {
        own->writer->complete();
        own->writer.reset();
        own->reader = open_on_all_ranks(own->save.partial_file(), job_);
      });
      own->work = in_background([&reader = *own->reader, this] { verify_share(reader, job_); });
    }
    own->times.seconds += watch.seconds();
    own->times.wait_seconds += held.seconds();
    if (!own->reader) return own->times;
    pending_ = std::move(own);
  }
  return std::nullopt;
}

}  // namespace tessera
