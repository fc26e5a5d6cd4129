#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tessera/checkpoint/state_shards.hpp"
#include "tessera/comm/job.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/core/units.hpp"
#include "tessera/deck/deck.hpp"

// Functions that take a Job are collective, and throw the same SharedError on every rank.
namespace tessera {

// File name to contents: the tokenizer and configuration files that an export carries along.
using ModelFiles = std::map<std::string, std::string>;

// The lowest validation loss so far, which checkpoint.keep_best follows.
struct BestStep {
  int64_t step = 0;
  double loss = 0;
  std::string data_fingerprint;  // Losses on other validation data do not compare.
};

struct HashedItems {
  Range items;
  uint64_t hash = 0;  // DataSource::hash of them.
};

// Which training data a run has, and how far it has come.
struct DataRecord {
  std::optional<int64_t> position;    // In the epochs laid end to end. The first checkpoints had none.
  int64_t samples = 0;                // In an epoch; 0 if unknown.
  std::vector<HashedItems> files;     // One for each.
  std::vector<std::string> held_out;  // Files that a pattern of data.train matched, and data.validation took.
  bool truncates_text = false;        // The run began when data.packing = auto made one sample of every document.
  std::vector<int64_t> entry_starts;  // Empty unless the run weights or splits the entries of data.train.
  int64_t run_length = 1, runs_in_window = 1;  // Of its shuffle. See ShuffleRuns.
};

// The course of the training loss, by which a blow-up is told from noise.
struct LossTrend {
  int64_t steps = 0;
  double first = 0, last = 0;
  double recent = 0, mean = 0;   // Over a few steps, and over more.
  double level = 0, lowest = 0;  // Over a tenth of the run so far, and the lowest of that.
  double rise = 0, fall = 0;     // From one step to the next, on average, while the loss is near the lowest.
  int64_t blew_up_at = 0;        // 0 unless the loss has yet to come back.
  int64_t good_step = -1;        // The newest checkpoint after which the loss was still as usual, if any.
};

// What train.patience counts.
struct Plateau {
  double lowest_loss = 0;
  int64_t validations = 0;  // Since the one that gave it.
  std::string data_fingerprint;
};

// DPO: each pair's log p(chosen) - log p(rejected) under the run's initial weights, by a key that identifies the pairs.
// A list that is shorter than its data is still being computed.
using References = std::map<std::string, std::vector<float>>;

// The weights from which a LoRA or DPO run began. No later job changes this.
struct Origin {
  std::string weights;           // Their fingerprint, or the keys that drew them.
  std::string base;              // The full path of the model to which the adapters apply, if there is one.
  std::string base_fingerprint;  // Of that model alone.
};

// All that a checkpoint holds beside its tensors.
struct CheckpointHeader {
  int64_t step = 0;
  DeckValues deck;
  int64_t decay_end = 0;  // What optimizer.decay_end = auto stands for.
  std::string data_fingerprint;
  std::string plan;        // JSON
  std::string provenance;  // JSON
  ModelFiles model_files;
  int64_t moments_start = 0;  // The step after which the optimizer's moments were last zero.
  std::optional<BestStep> best;
  std::string branched_from;     // The checkpoint from which the run directory began, if any.
  std::set<int64_t> milestones;  // The steps that any job's checkpoint.keep_every has kept.
  std::string normalization;     // A network's, as normalization.hpp spells it.
  DataRecord data;
  LossTrend trend;
  std::string init_fingerprint;        // Of model.init_from's weights, if known.
  std::vector<std::string> overrides;  // The keys that came from the command line, or may have.
  std::string base;                    // With LoRA: the file beside this one that holds the frozen tensors.
  std::optional<int64_t> tokens_seen;
  std::optional<Plateau> plateau;
  References references;
  Origin origin;
  std::map<std::string, float> fp8_maxima;  // From which per-tensor fp8 takes its next scales.
};

// Which checkpoints outlive a save, beside the header's best and milestones.
struct Retention {
  int64_t newest = 0;  // 0 keeps all.
  int64_t every = 0;   // Multiples of this step become milestones; 0 is off.
  int64_t also = -1;   // One more step to keep.
};

// The host memory that a rank needs, beside the state, to save or load any model on any number of ranks.
inline constexpr int64_t checkpoint_staging_bytes = 8 * MiB;

// Reads on the calling rank alone, and refuses a damaged header.
CheckpointHeader read_checkpoint_header(const std::filesystem::path& file);

// Writes RUN/checkpoints/step-NNNNNNNN.h5, all or nothing, and then removes those that are not to be kept.
// A state that is not finite is not saved, and gives the status `diverged`. Before it renames or removes a file,
// rank 0 calls `require_claim`, which throws if the directory is no longer this job's.
std::filesystem::path save_checkpoint(const std::filesystem::path& run_directory, const CheckpointHeader& header,
                                      const StateShards& state, Retention keep, const Job& job,
                                      const std::function<void()>& require_claim = {});

// Writes the tensors that are `in_base` to RUN/checkpoints/, and returns the file's name for the header. The name
// follows from the contents. Empty if there are no such tensors.
std::string save_base(const std::filesystem::path& run_directory, const StateShards& state, const Job& job,
                      const std::function<void()>& require_claim = {});

// The removal alone. `newest` is the header of the last save.
void rotate_checkpoints(const std::filesystem::path& run_directory, const CheckpointHeader& newest, Retention keep,
                        const Job& job, const std::function<void()>& require_claim = {});

// Creates RUN/checkpoints/, and refuses unless `files` more files of `bytes` each can be made there.
void require_room_for_checkpoints(const std::filesystem::path& run_directory, int64_t files, int64_t bytes,
                                  const Job& job);

// By the names of the files, the newest first.
std::vector<int64_t> checkpoint_steps(const std::filesystem::path& run_directory, const Job& job);
std::filesystem::path checkpoint_of_step(const std::filesystem::path& run_directory, int64_t step);
// Why that step's file is not sound; empty if it is.
std::string checkpoint_damage(const std::filesystem::path& run_directory, int64_t step, const Job& job);

// The newest whose checksums all hold; damaged ones are named in a warning and left in place. Empty only if the run
// has no checkpoint at all: if all are damaged, that is refused. So is a file that cannot be opened.
std::optional<std::filesystem::path> newest_sound_checkpoint(const std::filesystem::path& run_directory,
                                                             const Job& job);

// Checks every checksum, with the reading shared out over the ranks, and refuses a damaged file.
void verify_checkpoint(const std::filesystem::path& file, const Job& job);

// Fills this rank's shards, checking the checksum of all that it reads. Moments of another optimizer than the
// state's are not used: the state's start at zero, with a warning. Returns what it restored.
enum class Restore : uint8_t { weights, everything };
Restore load_checkpoint(const std::filesystem::path& file, Restore what, StateShards& state, const Job& job);

}  // namespace tessera
