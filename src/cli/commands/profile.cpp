#include "tessera/measure/profile.hpp"

#include "../command.hpp"
#include "device_option.hpp"
#include "tessera/core/log.hpp"
#include "tessera/storage/outputs.hpp"
#include "tessera/train/watchdog.hpp"

namespace tessera::cli {
namespace {

ExitStatus profile(const Arguments& arguments) {
  std::map<std::string, std::string> options = arguments.options;
  options.emplace("device", "auto");
  const Job& job = Job::world();
  set_stall_timeout(default_stall_seconds);
  DeviceRequest request{.share_gpu = options.contains("share-gpu")};
  job.agree([&] {
    request.kind = parse_device(options["device"]);
    if (job.rank() == 0) require_output(options["output"], profile_output, "--output");
  });
  const std::unique_ptr<Device> device = open_device(request, job);
  const std::string text = profile_allocation(*device, job);
  job.on_first_rank([&] { write_output(options["output"], profile_output, "--output", text); });
  note(fmt::format("wrote {0}; train with parallel.cluster={0}", options["output"]));
  return ExitStatus::finished;
}

const Registration profile_command({
    .name = "profile",
    .summary = "Measure this allocation's devices and links, and write a cluster file.",
    .options = {{"output", "FILE", "The cluster file to write", true},
                {"device", "auto|cpu|cuda", "The device to measure (default auto)"},
                {"share-gpu", nullptr, "Let several ranks use one GPU"}},
    .parallel = true,
    .run = profile,
    .before_mpi = start_watchdog,
});

}  // namespace
}  // namespace tessera::cli
