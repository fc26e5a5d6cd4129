#include "train/run_report.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "catch.hpp"
#include "temporary_folder.hpp"
#include "tessera/report/report.hpp"

namespace tessera::test {

TEST_CASE("the cause of a finished run is in its log, its summary and its report", "[train]") {
  const TemporaryFolder folder;
  RunReport report(folder.path(""), {}, "{}");
  const int usual = dup(STDERR_FILENO), log = open(folder.write("log", "").c_str(), O_WRONLY);
  dup2(log, STDERR_FILENO);
  report.finish({ExitStatus::finished, "the loss blew up"}, {}, {});
  dup2(usual, STDERR_FILENO);
  for (const int descriptor : {usual, log}) close(descriptor);
  CHECK(read_file(folder.path("log")) == "warning: the loss blew up\n");
  const auto summary = nlohmann::json::parse(read_file(folder.path("summary.json")));
  CHECK((summary["status"] == "finished" && summary["cause"] == "the loss blew up"));
  CHECK(report_page(folder.path(""), true).find("<p>the loss blew up</p>") != std::string::npos);
}

}  // namespace tessera::test
