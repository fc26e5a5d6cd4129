#include "tessera/rundir/metrics.hpp"

#include <sys/resource.h>

#include <boost/algorithm/string/replace.hpp>
#include <csignal>

#include "catch.hpp"
#include "temporary_folder.hpp"

namespace tessera::test {
namespace {

constexpr const char* columns =
    "step,loss,grad_norm,learning_rate,step_seconds,samples_per_second,validation_loss,tokens_per_second,scored_"
    "targets,accuracy,validation_accuracy,tokens_seen,margin,validation_margin,z_loss,balance_loss,expert_load";

// With a row for each of these steps.
std::string table(std::initializer_list<int> steps, const char* end = "\n") {
  std::string text = fmt::format("{}{}", columns, end);
  for (const int step : steps) text += fmt::format("{},0,0,0,0,0,,,0,,,,,,,,{}", step, end);
  return text;
}

struct Restarted {
  std::string text;
  bool has_copy = false;
  bool operator==(const Restarted&) const = default;
};

Restarted restarted(const std::string& before, int64_t last_step) {
  const TemporaryFolder folder;
  const std::string file = folder.write("metrics.csv", before);
  MetricsFile(file, last_step).sync();
  const bool has_copy = std::filesystem::exists(file + ".old");
  if (has_copy) CHECK(read_file(file + ".old") == before);
  return {read_file(file), has_copy};
}

}  // namespace

TEST_CASE("a bad step number costs its own row alone, and a copy is kept", "[rundir]") {
  const auto with_row = [](std::initializer_list<int> before, const char* step, std::initializer_list<int> after) {
    return table(before) + step + ",9,9,9,9,9,,,9,,,,,,,,\n" + table(after).substr(table({}).size());
  };
  for (const char* step : {"9999", "8", "6", "4", "2", "1", "0", "-3", "3.5", "x", "", "\"3x", "1e30"}) {
    CAPTURE(step);
    CHECK(restarted(with_row({1, 2}, step, {4, 5, 6, 7}), 6) == Restarted{table({1, 2, 4, 5, 6}), true});
  }
  for (const char* step : {"9999", "5", "3", "2"}) {
    CAPTURE(step);
    CHECK(restarted(with_row({}, step, {2, 3, 4}), 4) == Restarted{table({2, 3, 4}), true});
    CHECK(restarted(with_row({1, 2, 3}, step, {}), 4) == Restarted{table({1, 2, 3}), true});
  }
  // A branch's rows start after step 1.
  CHECK(restarted(with_row({51, 52}, "50", {54, 55}), 55) == Restarted{table({51, 52, 54, 55}), true});
  CHECK(restarted(table({1, 2}) + "3,0,oops,0,0,0,,,0,,,,,,,,\n", 3) ==
        Restarted{table({1, 2}) + "3,0,,0,0,0,,,0,,,,,,,,\n", true});
}

TEST_CASE("what a job will write again needs no copy", "[rundir]") {
  for (const char* tail : {"", "5", "5,0,0", "5,0,0,0,0,0,,,0"}) {
    CHECK(restarted(table({1, 2, 3, 4}) + tail, 2) == Restarted{table({1, 2}), false});
  }
  CHECK(restarted(table({3, 4}), 2) == Restarted{table({}), false});
  CHECK(restarted(table({10, 20, 30}), 30) == Restarted{table({10, 20, 30}), false});
}

TEST_CASE("metrics that a spreadsheet has saved keep their values", "[rundir]") {
  using boost::replace_all_copy;
  const std::string rows =
      "999,2.345,1.5,3e-05,0.25,32,,1234.5,4096,0.5,,,,,,,\n1000,2.125,1,0.001,0.5,16,2.5,617,4096,1,0.25,,,,0.125,,\n";
  const std::string own = table({}) + rows, semicolons = replace_all_copy(own, ",", ";");
  std::string utf16 = "\xFF\xFE";
  for (const char letter : replace_all_copy(own, ",", "\t")) utf16 += {letter, '\0'};
  const std::string quoted = '"' + replace_all_copy(replace_all_copy(own, ",", "\",\""), "\n", "\"\n\"") + '"';
  const size_t second = rows.find("1000");
  for (const std::string& saved :
       {replace_all_copy(own, "\n", "\r"), replace_all_copy(own, "\n", "\r\r\n"), "\xEF\xBB\xBF" + own, utf16, quoted,
        "sep=;\n" + semicolons, own.substr(0, own.size() - 1), own + ",,,,\n\n", replace_all_copy(own, "\n", ",,\n"),
        replace_all_copy(own, ",\n", "\n"), replace_all_copy(own, ",", " , "), replace_all_copy(own, "step,", "Step,"),
        replace_all_copy(own, "\n1000,", "\n1.00E+03,"), table({}) + rows.substr(second) + rows.substr(0, second)}) {
    CAPTURE(saved);
    CHECK(restarted(saved, 1000) == Restarted{own, false});
  }
  for (const std::string& saved :
       {replace_all_copy(semicolons, ".", ","), replace_all_copy(quoted, ".", ","), "My run\n\n" + own,
        replace_all_copy(own, "1234.5,4096,0.5", "\"1,234.5\",\"4,096\",50%"), own + "mean,2.235,,,,,,,,,\n",
        replace_all_copy(own, "\n", ",note\n"), "index," + replace_all_copy(own, "\n", "\n7,")}) {
    CAPTURE(saved);
    CHECK(restarted(saved, 1000) == Restarted{own, true});
  }
}

TEST_CASE("a file that is saved over while a job runs loses no row", "[rundir]") {
  const TemporaryFolder folder;
  const std::string file = folder.path("metrics.csv");
  MetricsFile metrics(file, 0);
  for (const int step : {1, 2}) metrics.append({.step = step});
  folder.write("metrics.csv", table({1}, "\r\n"));
  metrics.append({.step = 3});
  write_file_atomically(file, table({1, 2, 3}));
  metrics.append({.step = 4});
  CHECK(read_file(file) == table({1, 2, 3, 4}));
  CHECK(read_file(file + ".old") == table({1}, "\r\n"));
  CHECK(!std::filesystem::exists(file + ".old-2"));
}

TEST_CASE("a row is in the file at once, with nine significant digits", "[rundir]") {
  const TemporaryFolder folder;
  MetricsFile metrics(folder.path("metrics.csv"), 0);
  metrics.append({1, 1.0 / 3, 20.0 / 3, 3e-5, 0.25, 32, ValidationMetrics{2.5, 2.0 / 3, -1}, 1e10 / 3, 12345678901, 0.5,
                  98765432101, 0.75, 1e-4});
  metrics.append({.step = 2});
  CHECK(read_file(folder.path("metrics.csv")) ==
        table({}) +
            "1,0.333333333,6.66666667,3e-05,0.25,32,2.5,3.33333333e+09,12345678901,0.5,0.666666667,98765432101,0.75,-1,"
            "0.0001,,\n2,0,0,0,0,0,,,0,,,,,,,,\n");
}

TEST_CASE("a restart leaves each step exactly once", "[rundir]") {
  const TemporaryFolder folder;
  for (const std::string& before :
       {table({1, 2}), table({1, 2, 3, 4}), table({1, 2}) + "3,0,0", table({1, 2, 3}, "\r\n"),
        table({1, 2}) + std::string(50, '\0'), table({1, 1, 2}), table({1}) + "2,0\n2,0,0,0,0,0,,,0,,\n"}) {
    const std::string file = folder.write("metrics.csv", before);
    MetricsFile(file, 2).append({.step = 3});
    CHECK(read_file(file) == table({1, 2, 3}));
  }
  // A torn row can look like an earlier one.
  const std::string file = folder.write("metrics.csv", table({1}) + "2,0,0,0,0,0,,");
  MetricsFile(file, 20).append({.step = 21});
  CHECK(read_file(file) == table({1, 21}));
  MetricsFile(folder.write("metrics.csv", "step,lo"), 0).append({.step = 1});
  CHECK(read_file(file) == table({1}));
}

TEST_CASE("an earlier version's file gets the new columns, and its last row can be validated", "[rundir]") {
  const TemporaryFolder folder;
  const std::string old_columns(columns, std::string_view(columns).find(",accuracy"));
  const std::string file = folder.write("metrics.csv", old_columns + "\n1,2,3,4,5,6,,8,9\n2,2,3,4,5,6,,8,9\n3,2,3\n");
  MetricsFile metrics(file, 2);
  metrics.set_validation({0.5, 0.25});
  metrics.append({.step = 3});
  CHECK(read_file(file) ==
        table({}) + "1,2,3,4,5,6,,8,9,,,,,,,,\n2,2,3,4,5,6,0.5,8,9,,0.25,,,,,,\n3,0,0,0,0,0,,,0,,,,,,,,\n");
  CHECK_ERROR(bad_input, MetricsFile(folder.write("metrics.csv", "step,loss\n1,2\n"), 0), "move it away");
}

TEST_CASE("the columns of validation entries are added, and never taken away", "[rundir]") {
  const TemporaryFolder folder;
  const std::string file = folder.write("metrics.csv", table({1}));
  MetricsFile(file, 1, 2).append({.step = 2, .validation = ValidationMetrics{.loss = 3, .entry_losses = {{}, 4}}});
  MetricsFile(file, 2, 0).append({.step = 3});
  CHECK(read_file(file) == std::string(columns) + ",validation_loss_1,validation_loss_2\n1,0,0,0,0,0,,,0,,,,,,,,,,\n" +
                               "2,0,0,0,0,0,3,,0,,,,,,,,,,4\n3,0,0,0,0,0,,,0,,,,,,,,,,\n");
  CHECK(!std::filesystem::exists(file + ".old"));
}

TEST_CASE("a metrics file that is right, or is not ours, is left untouched", "[rundir]") {
  const TemporaryFolder folder;
  const std::string file = folder.write("metrics.csv", table({1, 2}));
  std::filesystem::create_hard_link(file, folder.path("link"));
  MetricsFile(file, 2).sync();
  CHECK(std::filesystem::equivalent(file, folder.path("link")));
  CHECK_ERROR(bad_input, MetricsFile(folder.write("metrics.csv", "epoch;loss\n1;2\n"), 0), "metrics.csv",
              "move it away");
  CHECK(read_file(file) == "epoch;loss\n1;2\n");
}

TEST_CASE("a row that cannot be written is a failure", "[rundir]") {
  const TemporaryFolder folder;
  MetricsFile metrics(folder.path("metrics.csv"), 0);
  rlimit before{};
  REQUIRE(getrlimit(RLIMIT_FSIZE, &before) == 0);
  const rlimit full{table({}).size() + 5, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  REQUIRE(setrlimit(RLIMIT_FSIZE, &full) == 0);
  CHECK_ERROR(failed, metrics.append({.step = 1}), "metrics.csv", "cannot be written");
  REQUIRE(setrlimit(RLIMIT_FSIZE, &before) == 0);
  std::signal(SIGXFSZ, handler);
}

}  // namespace tessera::test
