#include "tessera/graph/short_graph.hpp"

#include <algorithm>
#include <numeric>

#include "tessera/graph/differentiate.hpp"

namespace tessera {
namespace {

class Shortener {
 public:
  explicit Shortener(const Graph& whole)
      : whole_(whole),
        trained_(needs_gradients(whole)),
        starts_(whole.sections.size() + 1),
        fixed_(whole.sections.size()) {
    for (const Node& node : whole.nodes) ++starts_[node.section + 1];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    // Only a section that hands its last result to the next one, and nothing else to anything, can be left out.
    for (const Node& node : whole.nodes) {
      for (const TensorId input : node.inputs) {
        const int source = whole.tensors[input].section;
        if (source != node.section && !(source + 1 == node.section && input == result_of(source)))
          fixed_[source] = true;
      }
    }
    for (const Result& result : whole.results) {
      if (result.kind != Result::Kind::sum || result.name == loss_result)
        fixed_[whole.tensors[result.tensor].section] = true;
    }
  }

  ShortGraph run(int most, int least_nodes) {
    const auto sections = static_cast<int>(whole_.sections.size());
    std::vector<int> repeats(sections + 1);  // How many like sections come just before.
    for (int section = 1; section < sections; ++section)
      repeats[section] = nodes_in(section) >= least_nodes && is_like_previous(section) ? repeats[section - 1] + 1 : 0;
    for (int section = 0; section < sections; ++section) {
      if (repeats[section] < most - 1 || repeats[section + 1] == 0)
        short_.graph.sections.push_back(whole_.sections[section]);
      short_.section_of.push_back(static_cast<int>(short_.graph.sections.size()) - 1);
    }
    copy_tensors();
    copy_nodes();
    Graph& graph = short_.graph;
    graph.parameters = kept(whole_.parameters);
    for (Parameter& parameter : graph.parameters) {
      if (parameter.gradient != no_tensor) parameter.gradient = ids_[parameter.gradient];
    }
    graph.states = kept(whole_.states);
    graph.ranges = kept(whole_.ranges);
    graph.constants = kept(whole_.constants);
    graph.feeds = kept(whole_.feeds);
    for (Feed& feed : graph.feeds) feed.source = feed.source == no_tensor ? no_tensor : ids_[feed.source];
    graph.results = kept(whole_.results);
    graph.step = ids_[whole_.step];
    graph.coordinates = ids_[whole_.coordinates];
    return std::move(short_);
  }

 private:
  int nodes_in(int section) const { return starts_[section + 1] - starts_[section]; }
  TensorId result_of(int section) const {
    return nodes_in(section) == 0 ? no_tensor : whole_.nodes[starts_[section + 1] - 1].outputs.front();
  }
  bool is_kept(int section) const {
    return section == 0 || short_.section_of[section] != short_.section_of[section - 1];
  }

  bool is_like_previous(int section) const {
    const int count = nodes_in(section);
    if (count != nodes_in(section - 1) || fixed_[section]) return false;
    const auto same = [&](TensorId own, TensorId other) {
      const Tensor &a = whole_.tensors[own], &b = whole_.tensors[other];
      const bool corresponds = a.section == b.section + 1 && (a.section < section || a.name == b.name);
      return own == other || (corresponds && a.type == b.type && a.role == b.role && trained_[own] == trained_[other]);
    };
    for (int index = starts_[section]; index < starts_[section + 1]; ++index) {
      const Node &a = whole_.nodes[index], &b = whole_.nodes[index - count];
      if (a.name != b.name || a.op->type() != b.op->type() || !std::ranges::equal(a.inputs, b.inputs, same) ||
          !std::ranges::equal(a.outputs, b.outputs, same))
        return false;
      const std::vector<TensorType> types = whole_.types(a.inputs);
      if (a.op->cost(types).forward != b.op->cost(types).forward) return false;
    }
    return true;
  }

  // The result of a section that is left out becomes that of the last one kept.
  void copy_tensors() {
    ids_.assign(whole_.tensors.size(), no_tensor);
    for (TensorId id = 0; id < std::ssize(whole_.tensors); ++id) {
      const int section = whole_.tensors[id].section;
      if (is_kept(section)) {
        ids_[id] = static_cast<TensorId>(short_.graph.tensors.size());
        short_.graph.tensors.emplace_back(whole_.tensors[id]).section = short_.section_of[section];
      } else if (id == result_of(section)) {
        ids_[id] = ids_[result_of(section - 1)];
      }
    }
  }

  void copy_nodes() {
    Graph& graph = short_.graph;
    for (int index = 0; index < std::ssize(whole_.nodes); ++index) {
      const Node& node = whole_.nodes[index];
      const auto next = static_cast<int>(graph.nodes.size());
      short_.node_of.push_back(is_kept(node.section) ? next : short_.node_of[index - nodes_in(node.section)]);
      if (!is_kept(node.section)) continue;
      Node& copy = graph.nodes.emplace_back(node);
      copy.section = short_.section_of[node.section];
      for (TensorId& input : copy.inputs) input = ids_[input];
      for (TensorId& output : copy.outputs) graph.tensors[output = ids_[output]].writer = next;
    }
  }

  template <class Entry>
  std::vector<Entry> kept(const std::vector<Entry>& entries) const {
    std::vector<Entry> found;
    for (const Entry& entry : entries) {
      if (is_kept(whole_.tensors[entry.tensor].section)) found.emplace_back(entry).tensor = ids_[entry.tensor];
    }
    return found;
  }

  const Graph& whole_;
  std::vector<bool> trained_;
  std::vector<int> starts_;  // By section: its first node.
  std::vector<bool> fixed_;
  std::vector<TensorId> ids_;
  ShortGraph short_;
};

}  // namespace

ShortGraph shorten(const Graph& whole, int most, int least_nodes) { return Shortener(whole).run(most, least_nodes); }

}  // namespace tessera
