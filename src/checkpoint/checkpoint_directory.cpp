#include <algorithm>
#include <charconv>
#include <future>
#include <sstream>

#include "checkpoint_file.hpp"
#include "tessera/checkpoint/checkpoint_index.hpp"
#include "tessera/checkpoint/state_subset.hpp"
#include "tessera/comm/ask_first_rank.hpp"
#include "tessera/core/log.hpp"
#include "tessera/storage/disk_space.hpp"
#include "tessera/storage/files.hpp"
#include "tessera/storage/striping.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

fs::path name_of_step(int64_t step) { return fmt::format("step-{:08}.h5", step); }

// A run's checkpoints/ folder. Every call is collective unless it says otherwise.
class CheckpointDirectory {
 public:
  CheckpointDirectory(const fs::path& run_directory, const Job& job, std::function<void()> require_claim = {})
      : path_(run_directory / "checkpoints"), job_(job), require_claim_(std::move(require_claim)) {}

  std::optional<fs::path> newest_sound() const {
    const std::vector<int64_t> steps = steps_newest_first();
    for (const int64_t step : steps) {
      const std::string damage = find_damage(step);
      if (damage.empty()) return file_of(step);
      job_.on_first_rank([&] { refuse_newer_checkpoint(file_of(step)); });
      warn(fmt::format("skipping a damaged checkpoint, which stays in place: {}", damage));
    }
    if (steps.empty()) return std::nullopt;
    throw SharedError(ExitStatus::bad_input,
                      fmt::format("{}: no checkpoint here is sound ({} damaged). Restore one from a copy, or move this "
                                  "folder away to start the run again",
                                  path_.string(), steps.size()));
  }

  // Adds the multiples of `every` that are here, and this one, to the header's milestones.
  void begin(CheckpointHeader& header, int64_t every) const {
    change([&] { prepare(); });
    add_milestones(header, every);
  }

  void commit(int64_t step) const {
    const bool taken = std::ranges::count(steps_newest_first(), step) > 0;
    if (taken && !find_damage(step).empty()) change([&] { set_damaged_aside(file_of(step)); });
    change([&] { rename_durably(partial_of(step), file_of(step)); });
    verdicts()[file_of(step)] = true;
  }

  void discard(const fs::path& partial) const {
    if (job_.rank() == 0 && has_claim()) remove_or_warn(partial);
  }

  std::string save_base(const StateShards& base) const {
    const fs::path partial = partial_path(path_ / "base.h5");
    try {
      change([&] { prepare(); });
      write_checkpoint_file(partial, {}, base, job_);
      verify_checkpoint(partial, job_);
      std::string name = ask_first_rank(
          job_, [&] { return fmt::format("base-{:016x}.h5", hash_of_weights(read_checkpoint_index(partial))); });
      change([&] {
        rename_durably(partial, path_ / name);
        // It stays, since a checkpoint that was moved elsewhere may need it.
        for (const fs::path& other : fs::directory_iterator(path_)) {
          if (other.filename().string().starts_with("base-") && other.filename() != name)
            warn(fmt::format("{} is the frozen base of an earlier attempt, which this run does not need",
                             other.string()));
        }
      });
      return name;
    } catch (const SharedError& error) {
      discard(partial);
      throw SharedError(ExitStatus::failed, fmt::format("the frozen base was not saved: {}", error.what()));
    }
  }

  // On one rank. The next save removes the probe if this is killed.
  void require_room(int64_t files, int64_t bytes) const {
    std::error_code ignored;
    const bool is_new = !fs::exists(path_, ignored);
    prepare();
    if (is_new) stripe_widely(path_, bytes, usual_block_bytes);
    const fs::path probe = File(partial_path(file_of(0)), File::Mode::create).path();
    remove_or_warn(probe);
    const std::optional<std::string> lack = files > 0 ? lack_of_room(probe, files, bytes) : std::nullopt;
    if (!lack) return;
    refuse("{}: {}, but {}. Make room, {}or set run.directory to a folder on another disk", path_.string(),
           files == 1 ? fmt::format("a checkpoint takes {}", format_bytes(bytes))
                      : fmt::format("this job needs room for {} more checkpoints of {} each, since one is only removed "
                                    "once the next is complete",
                                    files, format_bytes(bytes)),
           *lack, files > 2 ? "lower checkpoint.keep, " : "");
  }

  // Only sound checkpoints count, from `newest` down: any file of a later step was skipped as damaged.
  void rotate(CheckpointHeader newest, Retention retention) const {
    const int64_t keep = retention.newest;
    add_milestones(newest, retention.every);
    std::vector<int64_t> steps = steps_newest_first();
    std::erase_if(steps, [&](int64_t step) { return step > newest.step; });
    if (std::ssize(steps) <= keep) return;
    int64_t kept = 0;
    for (const int64_t step : steps) {
      const bool lasting =
          newest.milestones.contains(step) || (newest.best && newest.best->step == step) || step == retention.also;
      if (kept < keep) {
        kept += counts_as_sound(step) ? 1 : 0;
      } else if (!lasting) {
        change([&] {
          if (is_own_file(step)) remove_without_waiting(file_of(step));
        });
      }
    }
  }

  fs::path file_of(int64_t step) const { return path_ / name_of_step(step); }
  fs::path partial_of(int64_t step) const { return partial_path(file_of(step)); }

  std::vector<int64_t> steps_newest_first() const {
    std::istringstream words(ask_first_rank(job_, [&] {
      std::string text;
      for (const int64_t step : list("")) text += fmt::format("{} ", step);
      return text;
    }));
    std::vector<int64_t> steps;
    for (int64_t step = 0; words >> step;) steps.push_back(step);
    std::ranges::sort(steps, std::greater{});
    return steps;
  }

  // Empty if the file is sound.
  std::string find_damage(int64_t step) const {
    job_.on_first_rank([&] { require_access(file_of(step)); });
    std::string damage;
    try {
      job_.on_first_rank([&] { require_own_step(step); });
      verify_checkpoint(file_of(step), job_);
    } catch (const SharedError& error) {
      if (error.status() != ExitStatus::bad_input) throw;
      damage = error.what();
    }
    verdicts()[file_of(step)] = damage.empty();
    return damage;
  }

 private:
  // Which files this process has found sound or damaged, so that a save need not read all that it keeps again.
  static std::map<fs::path, bool>& verdicts() {
    static std::map<fs::path, bool> known;
    return known;
  }

  // Only this run writes step files here, so a fixed suffix cannot collide with another file.
  static fs::path partial_path(const fs::path& file) { return file.string() + ".partial"; }

  // Checks the claim first, since a job that has taken the directory over writes the same file names.
  void change(const std::function<void()>& work) const {
    job_.on_first_rank([&] {
      if (require_claim_) require_claim_();
      work();
    });
  }

  // On one rank.
  bool has_claim() const {
    try {
      if (require_claim_) require_claim_();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  void add_milestones(CheckpointHeader& header, int64_t every) const {
    if (every == 0) return;
    std::vector<int64_t> steps = steps_newest_first();
    steps.push_back(header.step);
    for (const int64_t step : steps) {
      if (step > 0 && step <= header.step && step % every == 0) header.milestones.insert(step);
    }
  }

  // On one rank. The steps of the entries that are named exactly as a checkpoint is, followed by `suffix`.
  std::vector<int64_t> list(const std::string& suffix) const {
    std::error_code error;
    const fs::directory_iterator entries(path_, error);
    if (error && error != std::errc::no_such_file_or_directory) {
      refuse("{}: cannot be listed: {}", path_.string(), error.message());
    }
    std::vector<int64_t> steps;
    for (const fs::directory_entry& entry : entries) {
      const std::string name = entry.path().filename();
      int64_t step = -1;
      std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), step);
      if (step >= 0 && name == name_of_step(step).string() + suffix) steps.push_back(step);
    }
    return steps;
  }

  // On one rank.
  void require_own_step(int64_t step) const {
    const int64_t stored = read_checkpoint_index(file_of(step)).step;
    if (stored != step) refuse("{}: holds step {}, not the one in its name", file_of(step).string(), stored);
  }

  // On one rank. A file that does not open may well be sound, and to skip it would roll the run back.
  static void require_access(const fs::path& file) {
    std::error_code error;
    if (fs::is_directory(file, error)) return;
    const File opened(file, File::Mode::read);
  }

  bool counts_as_sound(int64_t step) const {
    const std::string verdict = ask_first_rank(job_, [&] {
      const auto known = verdicts().find(file_of(step));
      if (known == verdicts().end()) return "unknown";
      return known->second ? "sound" : "damaged";
    });
    if (verdict != "unknown") return verdict == "sound";
    const std::string damage = find_damage(step);
    if (!damage.empty()) warn(fmt::format("a damaged checkpoint does not count towards checkpoint.keep: {}", damage));
    return damage.empty();
  }

  // On one rank. The name alone does not show that Tessera wrote a file.
  bool is_own_file(int64_t step) const {
    std::error_code error;
    if (fs::is_symlink(file_of(step), error)) return false;
    try {
      require_own_step(step);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  // On one rank. A save that was killed leaves its partial file behind.
  void prepare() const {
    make_directories(path_);
    freeing() = {};
    for (const int64_t step : list(partial_path(""))) remove_or_warn(partial_path(file_of(step)));
    remove_or_warn(partial_path(path_ / "base.h5"));
  }

  static void set_damaged_aside(const fs::path& file) {
    warn(fmt::format("{}: the damaged file of this step is now {}", file.string(), set_aside(file, "damaged")));
  }

  static std::future<void>& freeing() {
    static std::future<void> last;
    return last;
  }

  // A file's blocks are freed when it is last closed, which takes a third of a second for each gigabyte.
  static void remove_without_waiting(const fs::path& file) {
    auto held = std::make_unique<File>(file, File::Mode::read);
    remove_or_warn(file);
    freeing() = std::async(std::launch::async, [held = std::move(held)]() mutable { held.reset(); });
  }

  static void remove_or_warn(const fs::path& file) {
    std::error_code error;
    fs::remove(file, error);
    if (error) warn(fmt::format("{}: cannot be removed: {}", file.string(), error.message()));
  }

  fs::path path_;
  const Job& job_;
  std::function<void()> require_claim_;
};

}  // namespace

StepSave::StepSave(fs::path run_directory, CheckpointHeader header, Retention keep, const Job& job,
                   std::function<void()> require_claim)
    : run_directory_(std::move(run_directory)),
      header_(std::move(header)),
      keep_(keep),
      job_(job),
      require_claim_(std::move(require_claim)) {
  attempt([&] { CheckpointDirectory(run_directory_, job_, require_claim_).begin(header_, keep_.every); });
  keep_.every = 0;  // The header now lists the milestones.
}

fs::path StepSave::partial_file() const { return CheckpointDirectory(run_directory_, job_).partial_of(header_.step); }

void StepSave::attempt(const std::function<void()>& work) const {
  try {
    work();
  } catch (const SharedError& error) {
    CheckpointDirectory(run_directory_, job_, require_claim_).discard(partial_file());
    throw SharedError(
        error.status() == ExitStatus::diverged ? ExitStatus::diverged : ExitStatus::failed,
        fmt::format("step {} was not saved, and earlier checkpoints are untouched: {}", header_.step, error.what()));
  }
}

fs::path StepSave::commit() const {
  attempt([&] { CheckpointDirectory(run_directory_, job_, require_claim_).commit(header_.step); });
  rotate_checkpoints(run_directory_, header_, keep_, job_, require_claim_);
  return checkpoint_of_step(run_directory_, header_.step);
}

fs::path save_checkpoint(const fs::path& run_directory, const CheckpointHeader& header, const StateShards& state,
                         Retention keep, const Job& job, const std::function<void()>& require_claim) {
  const StepSave save(run_directory, header, keep, job, require_claim);
  save.attempt([&] {
    write_checkpoint_file(save.partial_file(), save.header(), without_base(state), job);
    verify_checkpoint(save.partial_file(), job);
  });
  return save.commit();
}

std::string save_base(const fs::path& run_directory, const StateShards& state, const Job& job,
                      const std::function<void()>& require_claim) {
  const StateSubset base(state, [&](size_t tensor) { return state.in_base(tensor); });
  return base.tensors().empty() ? "" : CheckpointDirectory(run_directory, job, require_claim).save_base(base);
}

void rotate_checkpoints(const fs::path& run_directory, const CheckpointHeader& newest, Retention keep, const Job& job,
                        const std::function<void()>& require_claim) {
  try {
    if (keep.newest > 0) CheckpointDirectory(run_directory, job, require_claim).rotate(newest, keep);
  } catch (const SharedError& error) {
    warn(fmt::format("older checkpoints were not removed: {}", error.what()));
  }
}

void require_room_for_checkpoints(const fs::path& run_directory, int64_t files, int64_t bytes, const Job& job) {
  job.on_first_rank([&] { CheckpointDirectory(run_directory, job).require_room(files, bytes); });
}

std::vector<int64_t> checkpoint_steps(const fs::path& run_directory, const Job& job) {
  return CheckpointDirectory(run_directory, job).steps_newest_first();
}

fs::path checkpoint_of_step(const fs::path& run_directory, int64_t step) {
  return run_directory / "checkpoints" / name_of_step(step);
}

std::string checkpoint_damage(const fs::path& run_directory, int64_t step, const Job& job) {
  return CheckpointDirectory(run_directory, job).find_damage(step);
}

std::optional<fs::path> newest_sound_checkpoint(const fs::path& run_directory, const Job& job) {
  return CheckpointDirectory(run_directory, job).newest_sound();
}

}  // namespace tessera
