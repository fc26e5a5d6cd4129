#include "tessera/selftest/selftest.hpp"

#include <sstream>

#include "../command.hpp"
#include "device_option.hpp"

namespace tessera::cli {
namespace {

std::vector<CaseSizes> parse_sizes(const std::string& list) {
  const std::map<std::string, CaseSizes> known = {
      {"awkward", CaseSizes::awkward}, {"full", CaseSizes::full}, {"huge", CaseSizes::huge}};
  std::vector<CaseSizes> sizes;
  std::istringstream words(keyword(list) + ",");
  for (std::string word; std::getline(words, word, ',');) {
    if (!known.contains(word))
      refuse("--sizes has '{}', but must list awkward, full or huge, with commas between", word);
    sizes.push_back(known.at(word));
  }
  return sizes;
}

ExitStatus selftest(const Arguments& arguments) {
  std::map<std::string, std::string> options = arguments.options;
  options.insert({{"device", "auto"}, {"sizes", "awkward,full"}, {"only", ""}});
  const Job& job = Job::world();
  DeviceRequest request{.deterministic = !options.contains("nondeterministic"),
                        .share_gpu = options.contains("share-gpu")};
  std::vector<CaseSizes> sizes;
  job.agree([&] {
    request.kind = parse_device(options["device"]);
    sizes = parse_sizes(options["sizes"]);
    if (options.contains("time") && arguments.options.contains("sizes")) {
      refuse("--time uses the sizes of a training step; leave out --sizes");
    }
  });
  const std::unique_ptr<Device> device = open_device(request, job);
  const bool passed = options.contains("time") ? run_kernel_timings(*device, job, options["only"])
                                               : run_selftest(*device, job, sizes, options["only"]);
  return passed ? ExitStatus::finished : ExitStatus::failed;
}

const Registration selftest_command({
    .name = "selftest",
    .summary = "Check this device's kernels against the reference ones, and this allocation's collectives.",
    .options = {{"device", "auto|cpu|cuda", "The device to check (default auto)"},
                {"sizes", "LIST", "Any of awkward, full and huge (default awkward,full)"},
                {"only", "TEXT", "Only the cases whose name contains this; `--only collectives` is all communication"},
                {"share-gpu", nullptr, "Let several ranks use one GPU"},
                {"nondeterministic", nullptr, "Use the kernels of run.deterministic = false"},
                {"time", nullptr, "Time the kernels at training sizes instead of checking them"}},
    .parallel = true,
    .run = selftest,
});

}  // namespace
}  // namespace tessera::cli
