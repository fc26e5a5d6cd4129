#include "tessera/analysis/simulator.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <tuple>
#include <utility>

#include "coverage.hpp"
#include "issue_order.hpp"
#include "prices.hpp"
#include "rank_classes.hpp"
#include "tessera/core/error.hpp"
#include "traffic.hpp"

namespace tessera {
namespace {

using namespace simulator;

constexpr double unknown = -1;

// The links that each rank has.
enum OwnLink : uint8_t { node_out, node_in, port_out, port_in, to_device, to_host, own_links };

// Simulates one rank of each class. A rank runs ahead until it reaches a transfer, whose time depends on its peers and
// on link contention. `Traffic` resolves the transfers in time order.
class Simulator {
 public:
  Simulator(const JobProgram& job, const Cluster& cluster, std::span<const int> nodes)
      : job_(job),
        cluster_(cluster),
        overlaps_(communication_overlaps(cluster)),
        classes_(classify_ranks(job, cluster, nodes)),
        meetings_(classes_.groups.size()),
        traffic_(static_cast<size_t>(classes_.count) * own_links) {
    for (const Program& program : job.programs) {
      prices_.push_back(prices_of(program, cluster));
      orders_.push_back(overlaps_ ? order_on_gpu(program) : order_on_cpu(program));
    }
    for (int rank = 0; rank < std::ssize(job.program_of_rank); ++rank) {
      if (classes_.of_rank[rank] == std::ssize(ranks_)) add_player(rank);
      ranks_[classes_.of_rank[rank]].times.ranks.push_back(rank);
    }
  }

  Simulation run() {
    for (RankState& state : ranks_) advance(state);
    while (const std::optional<Traffic::Finished> transfer = traffic_.next()) finish(*transfer);
    Simulation result{.distinct_of_rank = classes_.of_rank};
    for (const RankState& state : ranks_) {
      if (const auto stuck = std::ranges::find(state.finished, unknown); stuck != state.finished.end())
        fail("the ranks deadlock: rank {} waits at instruction {}", state.rank, stuck - state.finished.begin());
      for (const double time : state.finished) result.step_seconds = std::max(result.step_seconds, time);
    }
    for (RankState& state : ranks_) {
      measure_overlap(state, result.step_seconds);
      result.distinct.push_back(std::move(state.times));
    }
    return result;
  }

 private:
  struct Lane {
    size_t next = 0;
    double free = 0;
    int awaited = -1;  // The last instruction started, which must finish before the next.
  };

  struct OpenExchange {
    size_t messages_left = 0;
    std::vector<TimeSpan> spans;
  };

  struct RankState {
    int rank = 0;
    const Program* program = nullptr;
    std::vector<Lane> lanes;
    std::vector<double> launched, finished;                   // By instruction.
    std::map<Stream, std::map<int, OpenExchange>> exchanges;  // By instruction.
    std::map<Stream, double> exchanges_finished;
    RankTimes times;
  };

  struct Party {
    RankState* state;
    int instruction;

    double arrival() const { return state->launched[instruction]; }
  };

  // The messages from one rank to another, which go one at a time.
  struct Channel {
    std::deque<Party> senders, receivers;
    std::deque<int64_t> sizes;  // Of the senders' messages.
    bool between_nodes = false, busy = false;
    double free = 0;
  };

  struct Transfer {
    std::vector<Party> parties;
    Channel* channel = nullptr;  // For a message.
  };

  void add_player(int rank) {
    const int index = job_.program_of_rank[rank];
    const size_t count = job_.programs[index].instructions.size();
    ranks_.push_back({.rank = rank,
                      .program = &job_.programs[index],
                      .lanes = std::vector<Lane>(orders_[index].lanes.size()),
                      .launched = std::vector(count, unknown),
                      .finished = std::vector(count, unknown),
                      .times = {.program = index, .instructions = std::vector<TimeSpan>(count)}});
  }

  const Price& price_of(const RankState& state, size_t index) const { return prices_[state.times.program][index]; }
  int link_of(const RankState& state, OwnLink link) const { return classes_.of_rank[state.rank] * own_links + link; }

  const GroupPlace& seat_of(const RankState& state, int communicator) const {
    const GroupPlace& place = classes_.places[state.rank].at(communicator);
    if (place.group == nullptr) fail("rank {} is in no group of communicator {}", state.rank, communicator);
    return place;
  }

  void advance(RankState& state) {
    for (bool moved = true; moved;) {
      moved = false;
      for (size_t lane = 0; lane < state.lanes.size(); ++lane) {
        while (take_next(state, lane)) moved = true;
      }
    }
  }

  // False if the lane must wait.
  bool take_next(RankState& state, size_t number) {
    const IssueOrder& order = orders_[state.times.program];
    Lane& lane = state.lanes[number];
    if (lane.next == order.lanes[number].size()) return false;
    const int index = order.lanes[number][lane.next];
    const auto time_of = [](const std::vector<double>& times, int earlier) { return earlier < 0 ? 0 : times[earlier]; };
    const auto [earliest, start] = std::minmax({lane.free, time_of(state.finished, lane.awaited),
                                                time_of(state.finished, order.prerequisites[index].finished),
                                                time_of(state.launched, order.prerequisites[index].launched)});
    if (earliest == unknown) return false;

    const double seconds = price_of(state, index).seconds;
    state.launched[index] = start;
    lane = {lane.next + 1, start + seconds, index};
    const Party party{&state, index};
    const auto& operation = state.program->instructions[index].operation;
    if (const auto* collective = std::get_if<Collective>(&operation)) {
      join(party, *collective);
    } else if (const auto* exchange = std::get_if<Exchange>(&operation)) {
      post(party, *exchange);
      if (!overlaps_) lane.awaited = -1;
    } else if (overlaps_ && price_of(state, index).crosses_host_link()) {
      copy(party);
    } else {
      complete(party, {start, start + seconds}, seconds);
      state.finished[index] = start + seconds;
    }
    return true;
  }

  void complete(const Party& party, TimeSpan span, double busy) {
    RankTimes& times = party.state->times;
    if (const auto kind = price_of(*party.state, party.instruction).kind) times.busy.*kind += busy;
    times.instructions[party.instruction] = span;
  }

  void begin(Transfer transfer, double earliest, double seconds, std::span<const Traffic::Use> uses) {
    for (const Party& party : transfer.parties) earliest = std::max(earliest, party.arrival());
    traffic_.add(begun_, {earliest, earliest + seconds}, uses);
    under_way_.emplace(begun_++, std::move(transfer));
  }

  void finish(const Traffic::Finished& finished) {
    const Transfer transfer = std::move(under_way_.extract(finished.tag).mapped());
    for (const Party& party : transfer.parties) {
      if (transfer.channel != nullptr) {
        deliver(party, finished.span);
      } else {
        complete(party, finished.span, finished.span.seconds());
        party.state->finished[party.instruction] = finished.span.finish;
      }
    }
    if (Channel* channel = transfer.channel) {
      channel->busy = false;
      channel->free = finished.span.finish;
      send_next(*channel);
    }
    for (const Party& party : transfer.parties) advance(*party.state);
  }

  void copy(const Party& party) {
    const Price& price = price_of(*party.state, party.instruction);
    const int link = link_of(*party.state, price.kind == &BusySeconds::to_host ? to_host : to_device);
    begin({{party}}, 0, price.seconds, std::array{Traffic::Use{link, price.seconds - cluster_.host_link.latency}});
  }

  void join(const Party& party, const Collective& collective) {
    const int group_class = seat_of(*party.state, collective.communicator).group_class;
    const GroupClass& group = classes_.groups[group_class];
    std::vector<Party>& arrived = meetings_[group_class];
    arrived.push_back(party);
    if (std::ssize(arrived) < group.rank_classes) return;

    const CollectiveSides sides = sides_of(collective, {.size = group.spread.members});
    const TransferCost cost =
        collective_cost(collective.kind, std::max(sides.in_bytes, sides.out_bytes), group.spread, cluster_);
    std::vector<Traffic::Use> uses;
    for (const Party& member : arrived) {
      for (const OwnLink link : {node_out, node_in, port_out, port_in})
        uses.push_back({link_of(*member.state, link), link < port_out ? cost.within_node : cost.between_nodes});
    }
    begin({std::exchange(arrived, {})}, 0, cost.seconds, uses);
  }

  void post(const Party& party, const Exchange& exchange) {
    RankState& state = *party.state;
    const Stream stream = state.program->instructions[party.instruction].stream;
    state.exchanges[stream][party.instruction].messages_left = exchange.messages.size();
    if (exchange.messages.empty()) {
      complete(party, {party.arrival(), party.arrival()}, 0);
      return close_exchanges(state, stream);
    }
    const GroupPlace& place = seat_of(state, exchange.communicator);
    for (const Message& message : exchange.messages) {
      Channel& channel = channels_[message.send ? std::tuple(place.group_class, place.position, message.peer)
                                                : std::tuple(place.group_class, message.peer, place.position)];
      channel.between_nodes = classes_.nodes[state.rank] != classes_.nodes[place.group->at(message.peer)];
      (message.send ? channel.senders : channel.receivers).push_back(party);
      if (message.send) channel.sizes.push_back(message.bytes);
      send_next(channel);
    }
  }

  void send_next(Channel& channel) {
    if (channel.busy || channel.senders.empty() || channel.receivers.empty()) return;
    const Party sender = channel.senders.front(), receiver = channel.receivers.front();
    const Link& link = channel.between_nodes ? cluster_.between_nodes : cluster_.within_node;
    const double seconds = link.seconds(channel.sizes.front()), filling = seconds - link.latency;
    channel.senders.pop_front();
    channel.receivers.pop_front();
    channel.sizes.pop_front();
    channel.busy = true;
    begin({{sender, receiver}, &channel}, channel.free, seconds,
          std::array{Traffic::Use{link_of(*sender.state, channel.between_nodes ? port_out : node_out), filling},
                     Traffic::Use{link_of(*receiver.state, channel.between_nodes ? port_in : node_in), filling}});
  }

  void deliver(const Party& party, TimeSpan message) {
    const Stream stream = party.state->program->instructions[party.instruction].stream;
    OpenExchange& exchange = party.state->exchanges[stream].at(party.instruction);
    exchange.spans.push_back(message);
    if (--exchange.messages_left > 0) return;
    std::ranges::sort(exchange.spans, {}, &TimeSpan::start);
    Coverage moving;
    for (const TimeSpan& span : exchange.spans) moving.add(span);
    complete(party, {exchange.spans.front().start, message.finish}, moving.total());
    close_exchanges(*party.state, stream);
  }

  static void close_exchanges(RankState& state, Stream stream) {
    std::map<int, OpenExchange>& open = state.exchanges[stream];
    double& time = state.exchanges_finished[stream];
    for (auto first = open.begin(); first != open.end() && first->second.messages_left == 0; first = open.erase(first))
      state.finished[first->first] = time = std::max(time, state.times.instructions[first->first].finish);
  }

  void measure_overlap(RankState& state, double step_seconds) const {
    RankTimes& times = state.times;
    Coverage computing;
    std::vector<TimeSpan> transfers;
    for (size_t index = 0; index < times.instructions.size(); ++index) {
      const Price& price = price_of(state, index);
      if (price.kind == &BusySeconds::collectives || price.crosses_host_link()) {
        transfers.push_back(times.instructions[index]);
      } else if (price.kind == &BusySeconds::compute && state.program->instructions[index].stream == compute_stream) {
        computing.add(times.instructions[index]);
      }
    }
    times.idle = std::max(step_seconds - computing.total(), 0.0);
    for (const TimeSpan& span : transfers) times.hidden += computing.within(span);
  }

  const JobProgram& job_;
  const Cluster& cluster_;
  bool overlaps_;
  RankClasses classes_;
  std::vector<std::vector<Party>> meetings_;  // By group class: those that have come to its next collective.
  Traffic traffic_;
  std::vector<std::vector<Price>> prices_;                 // By program.
  std::vector<IssueOrder> orders_;                         // By program.
  std::vector<RankState> ranks_;                           // By class.
  std::map<std::tuple<int, int, int>, Channel> channels_;  // By group class, and the sender's and receiver's positions.
  std::map<int, Transfer> under_way_;                      // By tag.
  int begun_ = 0;
};

}  // namespace

double RankTimes::hidden_share() const {
  const double transfers = busy.collectives + busy.to_device + busy.to_host;
  return transfers > 0 ? std::min(hidden / transfers, 1.0) : 1;
}

double Simulation::hidden_share() const {
  double least = 1;
  for (const RankTimes& times : distinct) least = std::min(least, times.hidden_share());
  return least;
}

Simulation simulate(const JobProgram& job, const Cluster& cluster, std::span<const int> nodes) {
  return Simulator(job, cluster, nodes).run();
}

}  // namespace tessera
