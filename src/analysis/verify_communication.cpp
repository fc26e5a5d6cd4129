#include <algorithm>
#include <list>
#include <map>
#include <numeric>
#include <tuple>

#include "verifier_parts.hpp"

namespace tessera::verifier {
namespace {

// Runs the job with each rank blocking at every collective and exchange. Progress never disables other progress, so if
// this one order completes, all do. Real streams block less, so they cannot deadlock either.
class SerialRun {
 public:
  SerialRun(const JobProgram& job, const Memberships& memberships)
      : job_(job), memberships_(memberships), ranks_(job.program_of_rank.size()), ready_(ranks_.size()) {
    for (const Program& program : job.programs) {
      std::vector<int>& stops = stops_.emplace_back();
      for (int index = 0; index < std::ssize(program.instructions); ++index) {
        const auto& operation = program.instructions[index].operation;
        if (std::holds_alternative<Collective>(operation) || std::holds_alternative<Exchange>(operation))
          stops.push_back(index);
      }
    }
    for (const Partition& partition : job.communicators) arrivals_.emplace_back(partition.groups.size());
    std::iota(ready_.rbegin(), ready_.rend(), 0);
  }

  void play() {
    while (!ready_.empty()) {
      const int rank = ready_.back();
      ready_.pop_back();
      if (finished(rank)) continue;
      if (const auto* collective = std::get_if<Collective>(&current(rank).operation)) {
        join(rank, *collective);
      } else {
        post(rank, std::get<Exchange>(current(rank).operation));
      }
    }
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (!finished(rank)) fail("the ranks can deadlock:{}", chain_of_waits(rank));
    }
  }

 private:
  struct Progress {
    size_t stop = 0;
    int64_t unmatched = 0;  // Of the current exchange's messages.
  };
  struct Posted {
    int rank;
    const Message* message;
  };
  using Channel = std::tuple<int, int, int>;  // Communicator, sender and receiver.

  const Program& program_of(int rank) const { return job_.programs[job_.program_of_rank[rank]]; }
  const std::vector<int>& stops_of(int rank) const { return stops_[job_.program_of_rank[rank]]; }
  bool finished(int rank) const { return ranks_[rank].stop == stops_of(rank).size(); }
  int index_of(int rank) const { return stops_of(rank)[ranks_[rank].stop]; }
  const Instruction& current(int rank) const { return program_of(rank).instructions[index_of(rank)]; }
  std::string place(int rank) const {
    return fmt::format("rank {} at {}", rank, instruction_place(program_of(rank), index_of(rank)));
  }
  int group_of(int rank, int communicator) const {
    return memberships_[communicator][rank].value_or(Membership{}).group;
  }
  const std::vector<int>& members(int rank, int communicator) const {
    return job_.communicators[communicator].groups[group_of(rank, communicator)];
  }

  void release(int rank) {
    ++ranks_[rank].stop;
    ready_.push_back(rank);
  }

  void join(int rank, const Collective& own) {
    std::vector<int>& arrived = arrivals_[own.communicator][group_of(rank, own.communicator)];
    arrived.push_back(rank);
    const auto& first = std::get<Collective>(current(arrived.front()).operation);
    if (std::tie(own.kind, own.type, own.count) != std::tie(first.kind, first.type, first.count)) {
      fail("{} meets a different collective of {}", place(rank), place(arrived.front()));
    }
    if (arrived.size() < members(rank, own.communicator).size()) return;
    for (const int member : arrived) release(member);
    arrived.clear();
  }

  void post(int rank, const Exchange& exchange) {
    ranks_[rank].unmatched = std::ssize(exchange.messages);
    if (exchange.messages.empty()) release(rank);
    for (const Message& message : exchange.messages) {
      const int peer = members(rank, exchange.communicator)[message.peer];
      std::list<Posted>& waiting =
          channels_[{exchange.communicator, message.send ? rank : peer, message.send ? peer : rank}];
      if (waiting.empty() || waiting.front().message->send == message.send) {
        waiting.push_back({rank, &message});
        continue;
      }
      if (const int64_t bytes = waiting.front().message->bytes; bytes != message.bytes) {
        fail("a message of {} bytes of {} meets one of {} bytes of {}", message.bytes, place(rank), bytes, place(peer));
      }
      waiting.pop_front();
      for (const int side : {rank, peer}) {
        if (--ranks_[side].unmatched == 0) release(side);
      }
    }
  }

  int awaited_by(int rank) const {
    if (const auto* collective = std::get_if<Collective>(&current(rank).operation)) {
      const std::vector<int>& arrived = arrivals_[collective->communicator][group_of(rank, collective->communicator)];
      return *std::ranges::find_if(members(rank, collective->communicator),
                                   [&](int member) { return std::ranges::find(arrived, member) == arrived.end(); });
    }
    const auto& [channel, waiting] = *std::ranges::find_if(
        channels_, [&](const auto& other) { return !other.second.empty() && other.second.front().rank == rank; });
    return members(rank, std::get<0>(channel))[waiting.front().message->peer];
  }

  // It ends in a cycle, or at a rank that has nothing left to do.
  std::string chain_of_waits(int rank) const {
    std::string text;
    for (std::vector<bool> seen(ranks_.size()); !seen[rank]; rank = awaited_by(rank)) {
      if (finished(rank)) return fmt::format("{}\n  rank {} has finished", text, rank);
      seen[rank] = true;
      text += fmt::format("\n  {} waits for rank {}", place(rank), awaited_by(rank));
    }
    return text;
  }

  const JobProgram& job_;
  const Memberships& memberships_;
  std::vector<std::vector<int>> stops_;  // By program: its instructions that communicate.
  std::vector<Progress> ranks_;
  std::vector<int> ready_;
  std::vector<std::vector<std::vector<int>>> arrivals_;  // By communicator and group.
  std::map<Channel, std::list<Posted>> channels_;        // Each holds only sends or only receives.
};

}  // namespace

void check_communication(const JobProgram& job, const Memberships& memberships) { SerialRun(job, memberships).play(); }

}  // namespace tessera::verifier
