#include "rank_classes.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace tessera::simulator {
namespace {

// Gives equal descriptions one number, counting up from 0.
class Numbering {
 public:
  int operator()(const std::vector<int>& description) {
    return numbers_.try_emplace(description, count()).first->second;
  }
  int count() const { return static_cast<int>(numbers_.size()); }

 private:
  std::map<std::vector<int>, int> numbers_;
};

// Starts with a class for each program, and splits classes whose groups differ until none does.
class Classifier {
 public:
  Classifier(const JobProgram& job, const Cluster& cluster, std::span<const int> nodes)
      : job_(job), has_messages_(job.communicators.size()) {
    for (const Program& program : job.programs) {
      for (const Instruction& instruction : program.instructions) {
        if (const auto* exchange = std::get_if<Exchange>(&instruction.operation)) {
          has_messages_[exchange->communicator] = true;
        }
      }
    }
    classes_.of_rank = job.program_of_rank;
    for (int rank = 0; rank < std::ssize(job.program_of_rank); ++rank)
      classes_.nodes.push_back(nodes.empty() ? rank / cluster.node_devices : nodes[rank]);
    classes_.places.assign(job.program_of_rank.size(), std::vector<GroupPlace>(job.communicators.size()));
  }

  RankClasses classify() {
    for (int before = -1; classes_.count != before;) {
      classify_groups();
      before = classes_.count;
      classes_.count = split_classes();
    }
    return std::move(classes_);
  }

 private:
  // A collective treats its members alike. Messages tell them apart by position, and by the node that each is on.
  void classify_groups() {
    Numbering number;
    classes_.groups.clear();
    for (int communicator = 0; communicator < std::ssize(job_.communicators); ++communicator) {
      for (const std::vector<int>& group : job_.communicators[communicator].groups) {
        Numbering node_number;
        std::set<int> members;
        std::vector<int> description = {communicator, static_cast<int>(group.size())};
        for (const int rank : group) {
          members.insert(classes_.of_rank[rank]);
          const int node = node_number({classes_.nodes[rank]});
          if (has_messages_[communicator]) description.insert(description.end(), {classes_.of_rank[rank], node});
        }
        const Spread spread = spread_of(group);
        description.insert(description.end(), {spread.nodes, spread.fewest});
        description.insert(description.end(), members.begin(), members.end());

        const int group_class = number(description);
        classes_.groups.resize(number.count());
        classes_.groups[group_class] = {static_cast<int>(members.size()), spread};
        for (int position = 0; position < std::ssize(group); ++position) {
          classes_.places[group[position]][communicator] = {&group, position, group_class};
        }
      }
    }
  }

  Spread spread_of(const std::vector<int>& group) const {
    std::map<int, int> on_node;
    for (const int rank : group) ++on_node[classes_.nodes[rank]];
    Spread spread{static_cast<int>(group.size()), static_cast<int>(on_node.size()), static_cast<int>(group.size())};
    for (const auto& [node, members] : on_node) spread.fewest = std::min(spread.fewest, members);
    return spread;
  }

  int split_classes() {
    Numbering number;
    for (size_t rank = 0; rank < classes_.of_rank.size(); ++rank) {
      std::vector<int> description = {classes_.of_rank[rank]};
      for (size_t communicator = 0; communicator < has_messages_.size(); ++communicator) {
        const GroupPlace& place = classes_.places[rank][communicator];
        description.insert(description.end(), {place.group_class, has_messages_[communicator] ? place.position : 0});
      }
      classes_.of_rank[rank] = number(description);
    }
    return number.count();
  }

  const JobProgram& job_;
  std::vector<bool> has_messages_;  // By communicator.
  RankClasses classes_;
};

}  // namespace

RankClasses classify_ranks(const JobProgram& job, const Cluster& cluster, std::span<const int> nodes) {
  return Classifier(job, cluster, nodes).classify();
}

}  // namespace tessera::simulator
