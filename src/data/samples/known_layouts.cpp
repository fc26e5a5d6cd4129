#include "known_layouts.hpp"

#include <fmt/ranges.h>
#include <hdf5.h>

#include <algorithm>
#include <set>

#include "tessera/core/ascii.hpp"
#include "tessera/storage/hdf5_coding.hpp"

namespace tessera {
namespace {

using hdf5::check;
using hdf5::Handle;

struct Suggestion {
  std::vector<std::string> axes, inputs, targets;

  // What changes in time is predicted from all of them.
  void add(const std::string& name, const std::string& letters) {
    axes.push_back(name + ":" + letters);
    inputs.push_back(name);
    if (letters.find('t') != std::string::npos) targets.push_back(name);
  }
};

class LayoutGuesser {
 public:
  LayoutGuesser(const Handle& file, const std::string& path, std::span<const DatasetDescription> datasets)
      : file_(file), path_(path), datasets_(datasets) {}

  Suggestion guess() const {
    if (has("/inputs")) return {};
    if (has("/full") && has("/unitPar")) return {{"/full:sssc", "/unitPar:c"}, {"/full"}, {"/unitPar"}};
    if (hdf5::exists(file_, "/t0_fields", path_)) return the_well();
    if (has("/x-coordinate")) return pdebench();
    if (has("/*/data") && has("/*/grid/x")) return pdebench_groups();
    return netcdf();
  }

 private:
  bool has(const std::string& name) const { return std::ranges::count(datasets_, name, &DatasetDescription::name) > 0; }

  // The group tN_fields holds tensors of order N.
  Suggestion the_well() const {
    Suggestion found;
    for (const DatasetDescription& own : datasets_) {
      if (own.name.size() < 12 || !own.name.starts_with("/t") || own.name.substr(3, 8) != "_fields/") continue;
      const Handle dataset = hdf5::open_dataset(file_, own.name, path_);
      const auto letter_if = [&](const char* attribute, const char* letter) {
        return hdf5::attribute_numbers(dataset, attribute, path_) == std::vector{0.0} ? "" : letter;
      };
      const std::string leading = std::string(letter_if("sample_varying", "n")) + letter_if("time_varying", "t");
      const size_t order = own.name[2] - '0';
      if (order <= 2 && leading.size() + order <= own.shape.size())
        found.add(own.name,
                  leading + std::string(own.shape.size() - leading.size() - order, 's') + std::string(order, 'c'));
    }
    return found;
  }

  Suggestion pdebench() const {
    const std::string grid(has("/z-coordinate") ? 3 : has("/y-coordinate") ? 2 : 1, 's');
    Suggestion found;
    for (const DatasetDescription& own : datasets_) {
      if (own.shape.size() == grid.size() + 1) found.add(own.name, "n" + grid);
      if (own.shape.size() == grid.size() + 2) found.add(own.name, (has("/t-coordinate") ? "nt" : "nc") + grid);
    }
    // Darcy flow is steady.
    if (found.targets.empty() && std::erase(found.inputs, "/tensor") > 0) found.targets = {"/tensor"};
    return found;
  }

  Suggestion pdebench_groups() const {
    const size_t rank = std::ranges::find(datasets_, "/*/data", &DatasetDescription::name)->shape.size();
    Suggestion found;
    if (rank > 2) found.add("/*/data", "t" + std::string(rank - 2, 's') + "c");
    return found;
  }

  // By the usual names of dimensions. A variable without a grid is a coordinate, or the bounds of one.
  Suggestion netcdf() const {
    const std::set<std::string> samples = {"n",      "sample",      "samples", "batch",     "member",
                                           "number", "realization", "run",     "trajectory"};
    const std::set<std::string> channels = {"channel",        "feature",     "features", "depth", "height_above_ground",
                                            "component",      "variable",    "level",    "lev",   "plev",
                                            "pressure_level", "model_level", "expver",   "bnds",  "nv"};
    struct Variable {
      std::string name, letters;
      std::vector<std::string> grid;
    };
    std::vector<Variable> variables;
    for (const DatasetDescription& own : datasets_) {
      Variable variable{own.name};
      for (const std::string& name : own.groups == 1 ? dimensions_of(own) : std::vector<std::string>()) {
        const char letter = samples.contains(name)                  ? 'n'
                            : name == "t" || name.ends_with("time") ? 't'
                            : channels.contains(name)               ? 'c'
                                                                    : 's';
        variable.letters += letter != 's' && variable.letters.find(letter) != std::string::npos ? 'c' : letter;
        if (letter == 's') variable.grid.push_back(name);
      }
      variables.push_back(variable);
    }
    const auto weight = [](const Variable& own) {
      return own.letters.find_first_of("nt") == std::string::npos ? 0 : own.grid.size();
    };
    const auto widest = std::ranges::max_element(variables, {}, weight);
    Suggestion found;
    for (const auto& [name, letters, grid] : variables) {
      if (weight(*widest) > 0 && grid == widest->grid) found.add(name, letters);
    }
    return found;
  }

  // Empty unless each axis has a dimension scale.
  std::vector<std::string> dimensions_of(const DatasetDescription& own) const {
    const Handle dataset = hdf5::open_dataset(file_, own.name, path_);
    if (check(H5Aexists(dataset.id(), "DIMENSION_LIST"), path_) == 0) return {};
    const Handle attribute(H5Aopen(dataset.id(), "DIMENSION_LIST", H5P_DEFAULT), path_);
    const Handle space(H5Aget_space(attribute.id()), path_), type(H5Tvlen_create(H5T_STD_REF_OBJ), path_);
    std::vector<hvl_t> scales(own.shape.size());
    if (H5Sget_simple_extent_npoints(space.id()) != std::ssize(scales) ||
        H5Aread(attribute.id(), type.id(), scales.data()) < 0)
      return {};
    std::vector<std::string> names;
    for (const hvl_t& scale : scales) {
      std::array<char, 1024> name{};
      if (scale.len > 0 && H5Rget_name(dataset.id(), H5R_OBJECT, scale.p, name.data(), name.size()) > 0)
        names.push_back(lower_case(std::filesystem::path(name.data()).filename().string()));
      H5free_memory(scale.p);
    }
    return names.size() == scales.size() ? names : std::vector<std::string>();
  }

  const Handle& file_;
  const std::string& path_;
  std::span<const DatasetDescription> datasets_;
};

}  // namespace

std::vector<std::pair<std::string, std::string>> suggest_keys(const Handle& file, const std::string& path,
                                                              std::span<const DatasetDescription> datasets) {
  const auto held = hdf5::lock();
  const Suggestion found = LayoutGuesser(file, path, datasets).guess();
  std::vector<std::pair<std::string, std::string>> keys;
  for (const auto& [key, list] :
       {std::pair("data.axes", &found.axes), {"data.inputs", &found.inputs}, {"data.targets", &found.targets}}) {
    if (!list->empty()) keys.emplace_back(key, fmt::format("{}", fmt::join(*list, ", ")));
  }
  return keys;
}

}  // namespace tessera
