#include <sys/resource.h>

#include <csignal>

#include "catch.hpp"
#include "checkpoint/checkpoint_file.hpp"
#include "fake_state.hpp"
#include "tessera/checkpoint/checkpoint_reader.hpp"

// Cases tagged [ranks] also run under mpirun, from tests/system/test_checkpoints.py.
namespace tessera::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// More than eight, so that HDF5 indexes the groups with heaps and trees, as in a real model.
const std::vector<StoredTensor> tensors{{"wte.weight", {37, 7}}, {"one", {1}},    {"block", {16}}, {"odd", {17}},
                                        {"cube", {2, 3, 5}},     {"h.0", {33}},   {"h.1", {2}},    {"h.10", {64}},
                                        {"h.2", {3, 1}},         {"qkv", {5, 18}}};

bool same(const CheckpointHeader& a, const CheckpointHeader& b) {
  return a.step == b.step && a.deck == b.deck && a.decay_end == b.decay_end && a.plan == b.plan &&
         a.data_fingerprint == b.data_fingerprint && a.provenance == b.provenance && a.model_files == b.model_files &&
         a.normalization == b.normalization && a.branched_from == b.branched_from && a.best && b.best &&
         a.best->step == b.best->step && a.best->loss == b.best->loss &&
         a.best->data_fingerprint == b.best->data_fingerprint;
}

// Whether the file is refused, once it is checked that if it is not, it gives the state and header of `step`.
bool is_refused(const fs::path& file, const std::vector<std::string>& slots, int64_t step) {
  try {
    verify_checkpoint(file, Job::world());
  } catch (const SharedError& error) {
    REQUIRE(error.status() == ExitStatus::bad_input);
    REQUIRE(std::string(error.what()).starts_with(file.string()));
    return true;
  }
  FakeState loaded(tensors, slots);
  load_checkpoint(file, Restore::everything, loaded, Job::world());
  REQUIRE(loaded.is_filled());
  REQUIRE(same(read_checkpoint_header(file), sample_header(step)));
  return false;
}

struct Run {
  fs::path save(int64_t step, int64_t keep) const {
    return save_checkpoint(directory.path(), sample_header(step), state, {keep}, Job::world());
  }
  std::optional<fs::path> newest() const { return newest_sound_checkpoint(directory.path(), Job::world()); }
  Names names() const { return names_in(directory / "checkpoints"); }

  SharedDirectory directory;
  FakeState state = FakeState({{"w", {40}}}).fill();
};

TEST_CASE("a checkpoint loads into any other sharding, at any block size", "[checkpoint][ranks]") {
  const SharedDirectory directory;
  unsigned seed = 0;
  for (const int64_t block_bytes : {4, 20, 64, 1000, 1 << 22}) {
    CAPTURE(block_bytes);
    const fs::path file = directory / std::to_string(block_bytes);
    write_checkpoint_file(file, sample_header(7), FakeState(tensors, adamw_slots, ++seed).fill(), Job::world(),
                          block_bytes);
    verify_checkpoint(file, Job::world());
    CHECK(same(read_checkpoint_header(file), sample_header(7)));
    FakeState loaded(tensors, adamw_slots, ++seed);
    load_checkpoint(file, Restore::everything, loaded, Job::world());
    CHECK(loaded.is_filled());

    write_checkpoint_file(directory / "again", sample_header(7), loaded, Job::world(), block_bytes);
    CHECK((read_file(directory / "again") == read_file(file)));
    Job::world().barrier();
  }
}

TEST_CASE("one rank's failure during a save or a load reaches all, and leaves nothing behind", "[checkpoint][ranks]") {
  const SharedDirectory run;
  const Job& job = Job::world();
  FakeState state = FakeState(tensors).fill();
  const fs::path first = save_checkpoint(run.path(), sample_header(1), state, {1}, job);
  for (int rank = 0; rank < job.size(); ++rank) {
    state.broken = job.rank() == rank;
    CHECK_ERROR(failed, save_checkpoint(run.path(), sample_header(2), state, {1}, job), "step 2 was not saved", "lost");
    CHECK_ERROR(failed, load_checkpoint(first, Restore::everything, state, job), "lost");
    CHECK(names_in(run / "checkpoints") == Names{"step-00000001.h5"});
    job.barrier();
  }
  job.on_first_rank([&] { damage_weights(first); });
  state.broken = false;
  CHECK_ERROR(bad_input, load_checkpoint(first, Restore::weights, state, job), "/parameters/", "checksum of block 0");
}

TEST_CASE("shards that leave a gap are never saved, even beside an overlap", "[checkpoint][ranks]") {
  const SharedDirectory run;
  FakeState state = FakeState({{"w", {8}}}).fill();
  std::ranges::fill(state.parts[0], FakeState::Part{});
  state.parts[0].front().positions = {0, 1, 2, 3, 4, 5, 6};
  if (Job::world().size() > 1) state.parts[0].back().positions = {6};
  CHECK_ERROR(failed, save_checkpoint(run.path(), sample_header(1), state, {}, Job::world()), "do not cover w");
}

TEST_CASE("moments load only where they are wanted and belong to the same optimizer", "[checkpoint]") {
  const Run run;
  const fs::path file = run.save(1, 0);
  FakeState weights_only({{"w", {40}}});
  load_checkpoint(file, Restore::weights, weights_only, Job::world());
  CHECK(weights_only.values(0) == run.state.values(0));
  CHECK(weights_only.values(0, "first_moment") == std::vector<float>(40, -1));

  FakeState momentum({{"w", {40}}}, {weights_slot, "first_moment"});
  load_checkpoint(file, Restore::everything, momentum, Job::world());
  CHECK(momentum.values(0) == run.state.values(0));
  CHECK(momentum.values(0, "first_moment") == std::vector<float>(40, 0));
}

TEST_CASE("a checkpoint of another model is refused by the tensor's name", "[checkpoint]") {
  const Run run;
  const fs::path file = run.save(1, 0);
  const auto load = [&](const std::vector<StoredTensor>& wanted) {
    FakeState state(wanted);
    load_checkpoint(file, Restore::everything, state, Job::world());
  };
  CHECK_ERROR(bad_input, load({{"w", {5, 8}}}), "/parameters/w has shape [40]", "[5, 8]");
  CHECK_ERROR(bad_input, load({{"w", {40}}, {"v", {1}}}), "lacks /parameters/v");
  CHECK_ERROR(bad_input, load({}), "holds /parameters/w");
}

// Past the superblock, flips bytes at random strides of up to `longest_stride`.
void flip_and_truncate(unsigned longest_stride) {
  const SharedDirectory directory;
  const fs::path file = directory / "file";
  const std::vector slots{weights_slot};
  write_checkpoint_file(file, sample_header(3), FakeState(tensors, slots).fill(), Job::world(), 256);
  const auto size = static_cast<int64_t>(fs::file_size(file));
  std::mt19937 random(5);
  const auto refused_with_flip = [&](int64_t offset) {
    const unsigned mask = random() % 2 == 0 ? 1U << random() % 8 : 1 + random() % 255;
    CAPTURE(offset, mask);
    flip_bits(file, offset, mask);
    const bool refused = is_refused(file, slots, 3);
    flip_bits(file, offset, mask);
    return refused;
  };
  for (const StoredArray& array : read_checkpoint_index(file).arrays) {
    if (array.bytes() > 0) CHECK(refused_with_flip(array.offset + array.bytes() - 1));
  }
  for (int64_t offset = 0; offset < size;
       offset += offset < 64 ? 1 : 1 + static_cast<int64_t>(random() % longest_stride)) {
    refused_with_flip(offset);
  }
  CHECK(!is_refused(file, slots, 3));
  for (int64_t length = size - 1; length >= 0; length = length * 3 / 4 - 1) {
    fs::resize_file(file, length);
    CHECK(is_refused(file, slots, 3));
  }
}

TEST_CASE("a flipped byte or a truncation is either detected or harmless", "[checkpoint]") { flip_and_truncate(80); }
TEST_CASE("a flip of any byte is either detected or harmless", "[.][every-byte]") { flip_and_truncate(1); }

TEST_CASE("rotation goes by the number of the step", "[checkpoint]") {
  const Run run;
  CHECK(!run.newest());
  for (const int64_t step : {8, 9, 10}) run.save(step, 2);
  CHECK(run.names() == Names{"step-00000009.h5", "step-00000010.h5"});
  for (const int64_t step : {99, 100}) run.save(step, 0);
  CHECK(run.names().size() == 4);
  for (const int64_t step : {99999999, 100000000}) run.save(step, 1);
  CHECK(run.names() == Names{"step-100000000.h5"});
  CHECK(run.newest() == run.directory / "checkpoints/step-100000000.h5");
}

TEST_CASE("a damaged checkpoint is skipped, kept, and never counted", "[checkpoint]") {
  const Run run;
  const fs::path sound = run.save(1, 2);
  const fs::path damaged = run.save(4, 2);
  damage_weights(damaged);
  const std::string contents = read_file(damaged);
  CHECK(run.newest() == sound);

  SECTION("before its step") {
    run.save(2, 1);
    CHECK(run.names() == Names{"step-00000002.h5", "step-00000004.h5"});
  }
  SECTION("after its step") {
    run.save(5, 2);
    CHECK(run.names() == Names{"step-00000001.h5", "step-00000004.h5", "step-00000005.h5"});
  }
  SECTION("at its step") {
    damage_weights(run.save(4, 2));
    CHECK(run.newest() == sound);
    run.save(4, 2);
    CHECK(run.names() ==
          Names{"step-00000001.h5", "step-00000004.h5", "step-00000004.h5.damaged", "step-00000004.h5.damaged-2"});
    CHECK((read_file(damaged.string() + ".damaged") == contents));
    CHECK(run.newest() == damaged);
  }
  SECTION("with none sound") {
    fs::resize_file(sound, 0);
    CHECK_ERROR(bad_input, run.newest(), "no checkpoint here is sound", "2 damaged");
  }
}

TEST_CASE("a save removes what a killed one left, and nothing that is not Tessera's", "[checkpoint]") {
  const Run run;
  const fs::path folder = run.save(5, 1).parent_path();
  fs::copy_file(folder / "step-00000005.h5", folder / "step-00000004.h5");
  fs::create_directory(folder / "step-00000002.h5");
  for (const char* name : {"step-00000003.h5", "step-1.h5", "notes.partial", "step-00000009.h5.partial"}) {
    write_file_atomically(folder / name, "text");
  }
  run.save(6, 1);
  CHECK(run.names() == Names{"notes.partial", "step-00000002.h5", "step-00000003.h5", "step-00000004.h5",
                             "step-00000006.h5", "step-1.h5"});
}

// A failed write leaves HDF5 with a dangling file, on which a later case could crash. A job ends at that point, and
// this case gets a process of its own, from tests/system/test_checkpoints.py.
TEST_CASE("a save that finds no room fails and keeps the last checkpoint", "[.][no-room]") {
  const Run run;
  const fs::path first = run.save(1, 1);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  for (const rlim_t room : {rlim_t{0}, fs::file_size(first) / 2, fs::file_size(first) - 1}) {
    const rlimit tight{room, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &tight);
    std::string message;
    try {
      run.save(2, 1);
    } catch (const Error& error) {
      if (error.status() == ExitStatus::failed) message = error.what();
    }
    setrlimit(RLIMIT_FSIZE, &usual);
    CAPTURE(room, message);
    CHECK(message.ends_with("File too large"));
    CHECK(run.names() == Names{"step-00000001.h5"});
  }
  std::signal(SIGXFSZ, handler);
  CHECK(run.newest() == first);
}

}  // namespace
}  // namespace tessera::test
