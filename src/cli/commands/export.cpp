#include "tessera/hub/export.hpp"

#include "../command.hpp"
#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/checkpoint/checkpoint_choice.hpp"
#include "tessera/core/log.hpp"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;

DType chosen_dtype(const Arguments& arguments) {
  const auto given = arguments.options.find("dtype");
  if (given == arguments.options.end() || keyword(given->second) == "fp32") return DType::f32;
  if (keyword(given->second) != "bf16") refuse("--dtype is '{}'; it must be fp32 or bf16", given->second);
  return DType::bf16;
}

WhichStep chosen_step(const Arguments& arguments) {
  const auto given = arguments.options.find("checkpoint");
  if (given == arguments.options.end()) return WhichStep::preferred;
  const std::optional<WhichStep> which = which_step(keyword(given->second));
  if (!which)
    refuse("--checkpoint is '{}'; it must be best or last. To export one file, name it as SOURCE", given->second);
  std::error_code ignored;
  if (fs::is_regular_file(arguments.positional[0], ignored)) {
    refuse("--checkpoint chooses a step of a run directory, but {} is a file", arguments.positional[0]);
  }
  return *which;
}

ExitStatus run_export(const Arguments& arguments) {
  const Job& job = Job::world();
  const fs::path source = arguments.positional[0], folder = arguments.positional[1];
  DType dtype{};
  WhichStep which{};
  job.agree([&] {
    dtype = chosen_dtype(arguments);
    which = chosen_step(arguments);
    if (source.extension() == ".ini")
      refuse("{}: export takes a run directory or a checkpoint, not a deck", source.string());
    if (folder.extension() == ".onnx" || folder.extension() == ".pt2")
      refuse("{}: export writes a folder; scripts/export_torch.py then turns a network's into such a file",
             folder.string());
  });
  const fs::path checkpoint = checkpoint_at(source, which, job);
  const fs::path newest = checkpoint == source ? "" : checkpoint_of_step(source, checkpoint_steps(source, job).at(0));
  job.agree([&] {
    if (job.rank() == 0) export_model(checkpoint, folder, {dtype, arguments.options.contains("adapter"), newest});
    note(fmt::format("exported {} to {} in {}", checkpoint.string(), folder.string(), name_of(dtype)));
  });
  return ExitStatus::finished;
}

const Registration export_command({
    .name = "export",
    .summary = "Write a checkpoint, or a run's best or last, as a Hugging Face folder; a network as model.safetensors.",
    .positional = {"SOURCE", "DIR"},
    .options = {{"dtype", "fp32|bf16", "The type of the weights (default fp32)"},
                {"checkpoint", "best|last",
                 "The step of a run directory (default best under checkpoint.keep_best, else last)"},
                {"adapter", nullptr, "Write a LoRA run's adapters as a PEFT folder, and not the merged model"}},
    .parallel = true,
    .run = run_export,
});

}  // namespace
}  // namespace tessera::cli
