#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "plan_file.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/json.hpp"

namespace tessera::planner {
namespace {

using nlohmann::json;

// The file may have been edited, so nothing in it is trusted.
class PlanReader {
 public:
  PlanReader(const PlanRequest& request, const std::string& text, const std::string& where)
      : request_(request), document_(parse_json_object(text, where)), plan_(base_plan(request)) {}

  PlannedModel read() {
    if (const int64_t version = whole(document_, "format_version", 1, INT32_MAX); version > plan_format_version)
      refuse("it has format version {}, and this Tessera reads up to {}; use a newer one", version,
             plan_format_version);
    check_model();
    read_parallel_config();
    read_placement(document_.at("placement"));
    Graph graph = graph_for(request_, plan_);
    if (const int64_t parameters = whole(document_, "parameters", 0, INT64_MAX); parameters != graph.parameter_count())
      refuse("it was made for another model, with {} parameters and not {}", parameters, graph.parameter_count());
    read_strategies(graph);
    read_sections(graph);
    PlannedModel model = compile(request_, plan_, std::move(graph));
    model.sharding = document_.value("sharding", request_.settings.parallel.random_strategies ? "random" : "megatron");
    if (model.sharding != "megatron" && model.sharding != "solver" && model.sharding != "random")
      refuse("its sharding must be megatron, solver or random");
    model.library_bytes = whole(document_, "library_bytes", 0, int64_t{1} << 50);
    if (document_.contains("step_seconds")) model.step_seconds = seconds(document_);
    model.avoided_paths = document_.value("avoided_paths", std::set<std::string>());
    model.checked_on = document_.value("checked_on", "");
    model.search_complete = document_.value("search_complete", true);
    for (const json& other : document_.value("alternatives", json::array())) {
      model.alternatives.push_back({mesh_in(other), other.at("schedule"), other.at("sharding"),
                                    static_cast<int>(whole(other, "virtual_stages", 1, INT32_MAX)),
                                    whole(other, "microbatch_size", 0, INT64_MAX), seconds(other),
                                    whole(other, "device_bytes", 0, INT64_MAX), other.at("simulated"),
                                    other.at("reason"), other.at("memory")});
    }
    return model;
  }

 private:
  static int64_t whole(const json& object, const char* key, int64_t least, int64_t most) {
    const json& value = object.at(key);
    if (!value.is_number_integer() || value.get<int64_t>() < least || value.get<int64_t>() > most)
      refuse("its {} is {}, and must be a whole number from {} to {}", key, show(value), least, most);
    return value;
  }

  static double fraction(const json& object, const char* key) {
    const json& value = object.at(key);
    if (!value.is_number() || value < 0 || value > 1) refuse("its {} is {}, and must be from 0 to 1", key, show(value));
    return value;
  }

  static double seconds(const json& object) {
    const json& value = object.at("step_seconds");
    if (!value.is_number() || value < 0) refuse("its step_seconds is {}, and must be 0 or more", show(value));
    return value;
  }

  static Mesh mesh_in(const json& object) {
    const auto size = [&](const char* axis) { return static_cast<int>(whole(object.at("mesh"), axis, 1, 1 << 20)); };
    const int experts = object.at("mesh").contains("expert") ? size("expert") : 1;
    const std::optional<Mesh> mesh = Mesh(size("pipeline"), size("data"), size("tensor")).dealing(experts);
    if (!mesh) refuse("its mesh cannot deal out experts among {} ranks", experts);
    return mesh->sharing_samples(object.at("mesh").contains("context") ? size("context") : 1);
  }

  // A key that only one side has comes from another version, and is skipped. read_strategies compares the ops.
  void check_model() const {
    const nlohmann::ordered_json keys = model_of(request_);
    const json stored = document_.value("model", json::object());
    if (!stored.is_object()) refuse("its model is {}, and must be an object", show(stored));
    for (const auto& [key, value] : stored.items()) {
      if (!keys.contains(key)) continue;
      // Plans of format 1 may give a window's size for both of its axes, where the deck gives it once.
      if (const std::string own = keys[key]; value != own && value != fmt::format("{0}, {0}", own))
        refuse("it was made for another model, with {} = {} and not {}", key, show(value), keys[key].dump());
    }
  }

  void read_parallel_config() {
    const Mesh& mesh = plan_.mesh = mesh_in(document_);
    if (const double ranks = 1.0 * mesh.pipeline * mesh.data() * mesh.context() * mesh.tensor();
        ranks != request_.resources.ranks())
      refuse("it was made for {} rank(s), and this job has {}", ranks, request_.resources.ranks());
    plan_.schedule = document_.at("schedule");
    const auto stages = static_cast<int>(document_.at("stages").size());
    if (stages % mesh.pipeline != 0)
      refuse("its {} stages cannot be shared by {} pipeline ranks", stages, mesh.pipeline);
    plan_.virtual_stages = stages / mesh.pipeline;
    if (document_.contains("virtual_stages") && document_.at("virtual_stages") != stages / mesh.pipeline)
      refuse("its virtual_stages disagrees with its {} stages", stages);
    plan_.repeats_key_heads = document_.value("repeats_key_heads", false);
    if (!document_.value("may_loop", false)) plan_.least_looped_microbatches = INT32_MAX;
    if (plan_.tensor_chunks == 1 && document_.contains("tensor_chunks"))
      plan_.tensor_chunks = static_cast<int>(whole(document_, "tensor_chunks", 1, 16));
    plan_.microbatch_size = whole(document_, "microbatch_size", 1, 1 << 24);
    const int64_t samples = ceil_divide(request_.settings.train.batch_size, mesh.data());
    if (plan_.sample_group == 0)
      plan_.microbatch_size = std::min(plan_.microbatch_size, std::max(samples, stored_samples()));
    if (plan_.microbatch_size < least_microbatch_size(plan_))
      refuse("its microbatches are too small for batch norm's groups of {} samples", plan_.sample_group);
    plan_ = covering_batch(plan_, request_.settings.train.batch_size);
  }

  int64_t stored_samples() const {
    return ceil_divide(whole(document_.at("made_for"), "batch_size", 1, 1 << 24), plan_.mesh.data());
  }

  void read_placement(const json& options) {
    const auto* const reduce =
        std::ranges::find(reduce_names, options.at("reduce_gradients").get<std::string>(), &ReduceName::first);
    if (reduce == reduce_names.end()) refuse("its reduce_gradients must be one of auto, step, microbatch");
    plan_.chunk_bytes = whole(document_, "chunk_size", 1, int64_t{1} << 50);
    plan_.placement = {options.at("policy"),
                       fraction(options, "shard_param_frac"),
                       fraction(options, "offload_optim_frac"),
                       fraction(options, "offload_param_frac"),
                       options.at("prefer_whole_copies"),
                       reduce->second,
                       static_cast<int>(whole(options, "max_prefetch", 0, INT32_MAX)),
                       whole(options, "device_limit", 0, INT64_MAX)};
  }

  void read_strategies(const Graph& graph) {
    const json& ops = document_.at("ops");
    if (ops.size() != graph.nodes.size())
      refuse("it was made for another model, with {} ops and not {}", ops.size(), graph.nodes.size());
    for (size_t index = 0; index < ops.size(); ++index) {
      const Node& node = graph.nodes[index];
      const json& op = ops.at(index);
      const std::string name = graph.full_name(node.outputs.front());
      if (op.at("name") != name || op.at("type") != node.op->type()) {
        refuse("it was made for another model, with the {} op {} where this one has the \"{}\" op \"{}\"",
               show(op.at("type")), show(op.at("name")), node.op->type(), name);
      }
      const std::vector<Strategy> legal = strategies_of(graph, node, plan_.mesh);
      const auto found = std::ranges::find(legal, op.at("strategy").get<std::string>(),
                                           [&](const Strategy& strategy) { return strategy.name(plan_.mesh); });
      if (found == legal.end())
        refuse("its strategy {} does not divide the sizes of {}", show(op.at("strategy")), name);
      plan_.strategies.push_back(*found);
    }
  }

  void read_sections(const Graph& graph) {
    std::map<std::string, int> numbers;
    plan_.stage_starts.clear();
    int next = 0;
    for (const json& stage : document_.at("stages")) {
      plan_.stage_starts.push_back(next);
      for (const json& name : stage.at("sections")) {
        if (next == std::ssize(graph.sections) || name != graph.sections[next])
          refuse("its stages have {} out of the model's order", show(name));
        numbers[name] = next++;
      }
      if (next == plan_.stage_starts.back()) refuse("one of its stages has no section");
    }
    if (next < std::ssize(graph.sections)) refuse("its stages lack {}", graph.sections[next]);
    const json all = document_.at("recompute") == "full" ? json(graph.sections) : json::array();
    for (const auto& [field, kind] :
         {std::pair("selective", Recomputation::selective), std::pair("recomputed", Recomputation::whole),
          std::pair("joined", Recomputation::joined)}) {
      for (const json& name : document_.value(field, kind == Recomputation::whole ? all : json::array())) {
        if (!numbers.contains(name)) refuse("it recomputes {}, which the model lacks", show(name));
        plan_.recomputed[numbers[name]] = kind;
      }
    }
    if (document_.at("recompute") != recompute_word(plan_, graph))
      refuse("its recompute disagrees with its list of recomputed sections");
  }

  const PlanRequest& request_;
  json document_;
  Plan plan_;
};

}  // namespace

bool made_for(const PlanRequest& request, const std::string& text) {
  const json earlier = json::parse(text, nullptr, false);
  return earlier.is_object() && earlier.contains("made_for") && earlier["made_for"] == json(inputs_of(request));
}

std::set<std::string> avoided_paths_of(const std::string& text) {
  json earlier = json::parse(text, nullptr, false);
  std::set<std::string> paths;
  if (!earlier.is_object()) return paths;
  for (const json& path : earlier["avoided_paths"]) {
    if (path.is_string()) paths.insert(path);
  }
  return paths;
}

PlannedModel read_plan(const PlanRequest& request, const std::string& text, const std::string& where) {
  PlanReader reader(request, text, where);
  try {
    return reader.read();
  } catch (const json::exception& error) {
    const std::string_view cause = error.what();
    refuse("{}: this is not a whole plan: {}", where, cause.substr(cause.find(' ') + 1));
  } catch (const Error& error) {
    if (error.status() != ExitStatus::bad_input) throw;
    refuse("{}: {}", where, error.what());
  }
}

}  // namespace tessera::planner
