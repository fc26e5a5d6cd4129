#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tessera/core/units.hpp"
#include "tessera/planner/planner.hpp"

namespace tessera {
namespace {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

// `alignments` has a < or a > for each column.
std::string table(const std::vector<Row>& rows, std::string_view alignments) {
  std::vector<size_t> widths(alignments.size());
  for (const Row& row : rows) {
    for (size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - row[column].size(), ' ');
      text += "  " + (alignments[column] == '>' ? padding + row[column] : row[column] + padding);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string text(const Json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

std::string seconds(double time) {
  if (time >= 1) return fmt::format("{:.4g} s", time);
  return time >= 1e-3 ? fmt::format("{:.3g} ms", time * 1e3) : fmt::format("{:.3g} us", time * 1e6);
}

std::string mesh_of(const Json& plan, const char* legend = "") {
  const Json& mesh = plan["mesh"];
  return fmt::format("{} x {} x {}{}", text(mesh["pipeline"]), text(mesh["data"]), text(mesh["tensor"]), legend) +
         (mesh["context"] == 1 ? "" : ", context " + text(mesh["context"])) +
         (mesh["expert"] == 1 ? "" : ", expert " + text(mesh["expert"]));
}

std::string schedule_of(const Json& plan) {
  if (plan["mesh"]["pipeline"] == 1 && plan["virtual_stages"] == 1) return "-";
  const bool counts = plan["virtual_stages"] > 1 && plan["schedule"] != "zb_v";
  return text(plan["schedule"]) + (counts ? " x" + text(plan["virtual_stages"]) : "");
}

std::string state_of(const Json& plan) {
  const auto percent = [&](const char* share) { return 100 * plan["state"][share].get<double>(); };
  if (percent("sharded_weights") + percent("offloaded_optimizer") == 0) return "all on the device";
  return fmt::format(
      "{:.0f}% of weights gathered at need; on the host {:.0f}% of optimizer state and {:.0f}% of weights",
      percent("sharded_weights"), percent("offloaded_optimizer"), percent("offloaded_weights"));
}

std::string parallelism(const Json& plan) {
  std::vector<Row> rows = {
      {"mesh", mesh_of(plan, " (pipeline x data x tensor)")},
      {"sharding", text(plan["sharding"]) + (plan["sequence_parallel"] == true ? ", with sequence parallelism" : "")},
      {"microbatches",
       fmt::format("{} of {} sample(s) on each data rank", text(plan["microbatches"]), text(plan["microbatch_size"]))}};
  if (plan["tensor_chunks"] != 1) rows.push_back({"tensor chunks", text(plan["tensor_chunks"])});
  if (plan["stages"].size() > 1) {
    std::vector<size_t> blocks;
    for (const Json& stage : plan["stages"]) blocks.push_back(stage["sections"].size());
    --blocks.front();
    --blocks.back();
    rows.push_back({"schedule", schedule_of(plan)});
    rows.push_back({"stage layers", fmt::format("{}", fmt::join(blocks, ","))});
  }
  std::vector<std::string> recomputed;
  for (const auto& [field, word] : {std::pair("recomputed", "full"), std::pair("selective", "selective")}) {
    if (!plan[field].empty())
      recomputed.push_back(fmt::format("{} in {} of the model's parts", word, plan[field].size()));
  }
  rows.push_back({"recompute", plan["recompute"] == "partial" ? fmt::format("{}", fmt::join(recomputed, ", "))
                                                              : text(plan["recompute"])});
  rows.push_back({"model state", state_of(plan)});
  return "Layout\n" + table(rows, "<<");
}

std::string memory(const Json& plan) {
  std::vector<Row> rows = {{"", "device", "host"}};
  for (const auto& [kind, bytes] : plan["memory"]["device"].items())
    rows.push_back({kind, format_bytes(bytes), format_bytes(plan["memory"]["host"][kind])});
  rows.push_back({"total", format_bytes(plan["device_bytes"]), format_bytes(plan["host_bytes"])});
  rows.push_back({"libraries, beside it", format_bytes(plan["library_bytes"])});
  return "Memory of the fullest rank, at its peak\n" + table(rows, "<>>");
}

std::string totals(const Json& plan) {
  const double step = plan["step_seconds"];
  const Json& inputs = plan["made_for"];
  const double samples = inputs["batch_size"].get<double>() / step;
  const double tokens = inputs["sequence_length"].get<double>() * (inputs.contains("train.objective") ? 2 : 1);
  std::vector<Row> rows = {
      {"step", fmt::format("{}, or {} {}/s, at an MFU of {:.0f}%", seconds(step), format_count(samples * tokens),
                           tokens > 1 ? "tokens" : "samples", 100 * plan["mfu"].get<double>())}};
  std::vector<std::string> parts;
  for (const auto& [part, time] : plan["busy_seconds"].items()) {
    if (time > step / 1000) parts.push_back(fmt::format("{} {}", part, seconds(time)));
  }
  rows.push_back({"busiest rank", fmt::format("{}", fmt::join(parts, ", "))});
  if (plan["steps"].is_null()) {
    rows.push_back({"run", "unknown without train.steps, or train.epochs and the data files"});
  } else {
    rows.push_back({"run", fmt::format("{} for {} steps, or {:.4g} node-hours, with {} of saves and no validation",
                                       format_duration(plan["total_seconds"]), text(plan["steps"]),
                                       plan["node_hours"].get<double>(), format_duration(plan["save_seconds"]))});
  }
  const Json& disk = plan["peak_disk_bytes"];
  rows.push_back(
      {"checkpoints",
       format_bytes(plan["checkpoint_bytes"]) + " each" +
           (plan["base_bytes"] == 0 ? "" : ", the frozen base's " + format_bytes(plan["base_bytes"]) + " once") +
           (disk.is_null() ? "" : ", and at most " + format_bytes(disk) + " on disk")});
  if (const Json& snapshot = plan["snapshot_bytes"]; snapshot > 0)
    rows.push_back({"saves", "in the background, with about " + format_bytes(snapshot) + " more on a rank's host"});
  return fmt::format("Time and disk, at {} rates\n",
                     plan["rates"] == "cluster file" ? "the cluster file's" : text(plan["rates"])) +
         table(rows, "<<");
}

std::string runners_up(const Json& plan) {
  const std::string limit = plan["search_complete"] == true
                                ? ""
                                : "The search ended at its limit, before its bounds had ruled out every other plan\n";
  if (plan["alternatives"].empty()) return limit.empty() ? "There are no runners-up\n" : limit;
  std::vector<Row> rows = {{"mesh", "schedule", "microbatch", "sharding", "memory", "step", "device", "why it lost"}};
  for (const Json& other : plan["alternatives"]) {
    const std::string mark = other["simulated"] == true ? "" : "~";
    rows.push_back({mesh_of(other), schedule_of(other), text(other["microbatch_size"]), text(other["sharding"]),
                    text(other["memory"]), mark + seconds(other["step_seconds"]),
                    mark + format_bytes(other["device_bytes"]), text(other["reason"])});
  }
  return "Runners-up (~ marks a lower bound; the others were simulated)\n" + table(rows, "<<><<>><") + limit;
}

std::string ops(const Json& plan) {
  std::vector<Row> rows = {{"op", "type", "strategy", "operations", "time", "parameters", "saved", "temp", "rule"}};
  for (const Json& op : plan["ops"]) {
    int64_t saved = 0;
    for (const Json& tensor : op["saved"]) saved += tensor["bytes"].get<int64_t>();
    const Json& bytes = op["memory"];
    rows.push_back({text(op["name"]), text(op["type"]), text(op["strategy"]), format_count(op["compute"]["total"]),
                    seconds(op["seconds"]["total"]), format_bytes(bytes["fwd"]["parameter"]), format_bytes(saved),
                    format_bytes(std::max(bytes["fwd"]["temp"], bytes["bwd"]["temp"])), text(op["rule"])});
  }
  const Json& mesh = plan["mesh"];
  const bool has_expert_axis = plan["ops"][0]["strategy"].get<std::string>().size() > (mesh["context"] == 1 ? 3 : 5);
  return fmt::format(
             "Ops, forward and backward, for one microbatch on one rank, before fusion. A strategy names the factor of "
             "the\nrule that the data axis splits, {}{}and then the tensor axis's; _ is none\n",
             has_expert_axis ? "the expert axis's, " : "", mesh["context"] == 1 ? "" : "the context axis's, ") +
         table(rows, "<<<>>>>><");
}

}  // namespace

std::string plan_report(const std::string& json, bool explain) {
  const Json plan = Json::parse(json);
  const Json& inputs = plan["made_for"];
  return fmt::format("{} parameters in {}, on {} {} rank(s) in {} node(s)\n\n{}\n{}\n{}\n{}{}",
                     format_count(plan["parameters"]), text(inputs["precision"]), text(inputs["ranks"]),
                     text(inputs["device"]), text(plan["nodes"]), parallelism(plan), memory(plan), totals(plan),
                     runners_up(plan), explain ? "\n" + ops(plan) : "");
}

}  // namespace tessera
