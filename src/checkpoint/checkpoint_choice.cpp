#include "tessera/checkpoint/checkpoint_choice.hpp"

#include <algorithm>

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/checkpoint/checkpoint_index.hpp"
#include "tessera/core/log.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

void require_sound_step(const fs::path& run, int64_t step, const std::vector<int64_t>& steps, const Job& job) {
  const std::string damage = checkpoint_damage(run, step, job);
  job.on_first_rank([&] {
    if (damage.empty()) return;
    refuse_newer_checkpoint(checkpoint_of_step(run, step));
    const auto other = std::ranges::find_if(steps, [&](int64_t each) { return each != step; });
    refuse("{}. Restore it from a copy{}", damage,
           other == steps.end()
               ? ""
               : fmt::format(", or name another checkpoint, such as {}", checkpoint_of_step(run, *other).string()));
  });
}

bool followed_best(const CheckpointHeader& header) {
  const auto key = header.deck.find("checkpoint.keep_best");
  return header.best && key != header.deck.end() && key->second == "true";
}

}  // namespace

std::optional<WhichStep> which_step(std::string_view word) {
  if (word == "last") return WhichStep::last;
  if (word == "best") return WhichStep::best;
  return std::nullopt;
}

fs::path checkpoint_at(const fs::path& source, WhichStep which, const Job& job) {
  std::error_code error;
  // The search is collective, so all ranks must see a directory.
  if (job.minimum(fs::is_directory(source, error) ? 1 : 0) == 0) return source;
  const std::vector<int64_t> steps = checkpoint_steps(source, job);
  job.agree([&] {
    if (!steps.empty()) return;
    refuse("{}: has no checkpoints/step-*.h5; name a run directory or one checkpoint file", source.string());
  });
  CheckpointHeader newest;
  try {
    job.agree([&] { newest = read_checkpoint_header(checkpoint_of_step(source, steps.front())); });
  } catch (const SharedError&) {
    require_sound_step(source, steps.front(), steps, job);
    throw;
  }
  const bool best = which == WhichStep::best || (which == WhichStep::preferred && followed_best(newest));
  const BestStep kept = newest.best.value_or(BestStep{});
  const int64_t step = best ? kept.step : steps.front();
  job.agree([&] {
    if (best && !newest.best) {
      refuse("{}: has no best step, since checkpoint.keep_best has seen no validation loss; give --checkpoint last",
             source.string());
    }
    if (std::ranges::count(steps, step) > 0) return;
    refuse("{}: the best step is {}, but {} is gone; restore it, or give --checkpoint last", source.string(), step,
           checkpoint_of_step(source, step).string());
  });
  require_sound_step(source, step, steps, job);
  if (best) {
    note(fmt::format("taking step {}, the best (validation loss {:.6g}); the last is {}", step, kept.loss,
                     steps.front()));
  } else if (which == WhichStep::preferred) {
    note(fmt::format("taking step {}, the last", step));
  }
  if (const int64_t blow_up = newest.trend.blew_up_at; blow_up > 0 && step >= blow_up) {
    warn(fmt::format("the loss blew up at step {}, and had not come back by step {}", blow_up, step));
  }
  return checkpoint_of_step(source, step);
}

}  // namespace tessera
