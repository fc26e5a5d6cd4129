#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <utility>

#include "program_passes.hpp"
#include "tessera/core/overloaded.hpp"

namespace tessera::lowering {
namespace {

// The location of a value other than an activation, and its stride from one microbatch to the next.
struct Place {
  Ref ref;
  int64_t stride = 0;
  bool fetched = false;  // It is on the host, and each microbatch gets a copy on the device when it first needs it.
};

std::map<int, Place> lasting_places(const Context& context) {
  const CompiledModel& model = context.model;
  const Graph& graph = model.graph;
  std::map<int, Place> places;
  for (size_t index = 0; index < graph.parameters.size(); ++index) {
    const Parameter& parameter = graph.parameters[index];
    const auto [chunk, first] = model.chunk_layout.places[index];
    places[parameter.tensor] = {{Placeholders::weights(chunk), first * size_of(graph.type(parameter.tensor).dtype)}};
    if (parameter.gradient == no_tensor) continue;
    places[parameter.gradient] = {{Placeholders::gradient(chunk), first * size_of(DType::f32)}};
  }
  for (const auto& [tensor, port] : model.ports.places) {
    const bool fetched =
        graph.tensors[tensor].role == Role::feed && model.ports.buffers[port.buffer].pool == Pool::host;
    places[tensor] = {{Placeholders(model).port(port.buffer), port.offset}, port.stride, fetched};
  }
  return places;
}

std::vector<Work> work_of(Pass pass, int section, int microbatch) {
  std::vector<Work> work;
  if (pass == Pass::forward) return {{Pass::forward, section, microbatch}};
  if (pass != Pass::weight_gradient) work.push_back({Pass::input_gradient, section, microbatch});
  if (pass != Pass::input_gradient) work.push_back({Pass::weight_gradient, section, microbatch});
  return work;
}

// A message before its buffer has a number.
struct PendingMessage {
  bool send = false;
  int peer = 0, value = 0, microbatch = 0;
};

// The messages between two pipeline ranks at one time form one exchange. All ranks issue exchanges in this order.
struct ExchangeOrder {
  int64_t time = 0;
  int order = 0;  // Upstream first, so that a pipeline rank can receive its next input before it sends its last result.
  std::pair<int, int> pipeline_ranks;
  auto operator<=>(const ExchangeOrder&) const = default;
};

// What all pipeline ranks share.
struct MessageSchedule {
  MessageSchedule(const Context& context, OutlinedCode its_outline, TimedSchedule its_schedule)
      : outline(std::move(its_outline)),
        places(lasting_places(context)),
        timed(std::move(its_schedule)),
        pending(timed.times.size()) {
    const Schedule& schedule = timed.schedule;
    pipeline_ranks.assign(schedule.stages, std::vector<int>(schedule.microbatches));
    for (int pipeline_rank = 0; pipeline_rank < std::ssize(schedule.actions); ++pipeline_rank) {
      for (const Action& action : schedule.actions[pipeline_rank])
        pipeline_ranks[action.stage][action.microbatch] = pipeline_rank;
    }
    for (const auto& [part, own] : outline.code)
      code[{part.first, context.sharded.stage_of[part.second]}].emplace_back(part.second, &own);
    for (auto& [part, sections] : code) {
      if (part.first != Pass::forward) std::ranges::reverse(sections);
    }
    for (int pipeline_rank = 0; pipeline_rank < std::ssize(schedule.actions); ++pipeline_rank) {
      for (size_t index = 0; index < timed.times[pipeline_rank].size(); ++index)
        add_messages(schedule.actions[pipeline_rank][index], pipeline_rank, timed.times[pipeline_rank][index].finish);
    }
  }

  void add_messages(const Action& action, int pipeline_rank, int64_t time) {
    const auto& sections = code[{action.pass, action.stage}];
    if (sections.empty()) return;
    for (const auto& part : *sections.back().second) {
      const auto* transfer = std::get_if<Transfer>(&part);
      const int peer = transfer == nullptr ? pipeline_rank : pipeline_ranks[transfer->to_stage][action.microbatch];
      if (peer == pipeline_rank) continue;
      const std::pair<int, int> ends = std::minmax(pipeline_rank, peer);
      const int order = action.pass == Pass::forward ? action.stage : -action.stage;
      const ExchangeOrder place = {time, orders.try_emplace({time, ends}, order).first->second, ends};
      pending[pipeline_rank][place].push_back({true, peer, transfer->from.slot, action.microbatch});
      pending[peer][place].push_back({false, pipeline_rank, transfer->to.slot, action.microbatch});
    }
  }

  OutlinedCode outline;
  std::map<int, Place> places;
  TimedSchedule timed;
  std::vector<std::vector<int>> pipeline_ranks;  // By stage and microbatch.
  // By pass and stage: its sections' code, in the order in which they run.
  std::map<std::pair<Pass, int>, std::vector<std::pair<int, const SectionCode*>>> code;
  std::map<std::pair<int64_t, std::pair<int, int>>, int> orders;              // By time and pipeline ranks.
  std::vector<std::map<ExchangeOrder, std::vector<PendingMessage>>> pending;  // By pipeline rank.
};

class SymbolicWriter {
 public:
  SymbolicWriter(const Context& context, const OutlinedCode& outline, const MessageSchedule& messages,
                 int pipeline_rank)
      : context_(context), outline_(outline), messages_(messages), pipeline_rank_(pipeline_rank) {
    symbolic_.program.buffers.assign(Placeholders(context.model).count(), {.persistent = true});
  }

  // Whatever a message depends on has an earlier place in the order, so there is no deadlock. A receive is posted
  // before the action during which it is expected to arrive.
  SymbolicProgram run(const std::vector<Action>& actions) {
    const auto& pending = messages_.pending[pipeline_rank_];
    auto next = pending.begin();
    for (size_t index = 0; index < actions.size(); ++index) {
      now_.action = static_cast<int>(index);
      now_.microbatch = actions[index].microbatch;
      const int64_t finish = messages_.timed.times[pipeline_rank_][index].finish;
      for (; next != pending.end() && next->first.time <= finish; ++next) {
        if (next->first.time == finish && std::ranges::any_of(next->second, &PendingMessage::send)) break;
        reach(next->first.time);
        exchange(next->second);
      }
      reach(finish);
      perform(actions[index]);
      for (const int buffer : std::exchange(sent_, {})) symbolic_.held_until[buffer] = symbolic_.size() - 1;
    }
    for (; next != pending.end(); ++next) exchange(next->second);
    expect_all_work();
    describe_loop();
    return std::move(symbolic_);
  }

 private:
  void append(Instruction instruction) {
    symbolic_.program.instructions.push_back(std::move(instruction));
    symbolic_.points.push_back(now_);
  }

  // The ends of the loop follow the last instructions that are due by their times.
  void reach(int64_t time) {
    const Span& loop = messages_.timed.loop;
    const int64_t before = std::exchange(time_, time);
    if (before <= loop.start && time > loop.start) symbolic_.program.loop.begin = symbolic_.size();
    if (before <= loop.finish && time > loop.finish) symbolic_.program.loop.end = symbolic_.size();
  }

  void describe_loop() {
    Loop& loop = symbolic_.program.loop;
    loop.turns = messages_.timed.shortening.turns;
    loop.microbatches = messages_.timed.shortening.period;
    for (const auto& [tensor, place] : messages_.places) {
      if (place.stride == 0) continue;
      const int64_t end = place.ref.offset + place.stride * context_.sharded.plan.microbatches;
      loop.rows.push_back({place.ref.slot, {place.ref.offset, end}, place.stride * loop.microbatches});
    }
  }

  Ref locate(const Ref& ref, int microbatch) {
    const Value& value = outline_.values[ref.slot];
    Ref source;
    if (value.role != Role::activation) {
      const Place& place = messages_.places.at(ref.slot);
      source = place.ref.advanced(microbatch * place.stride);
      if (!place.fetched) return source.advanced(ref.offset);
    }
    Ref& buffer = activations_[microbatch * std::ssize(outline_.values) + ref.slot];
    if (!buffer) {
      const std::string& section = context_.model.graph.sections[value.section];
      buffer = symbolic_.add_buffer(context_.names ? fmt::format("{}.{}#{}", section, value.name, microbatch) : "",
                                    value.bytes, value.use, Pool::device, {Holding::value, ref.slot, microbatch});
      if (source) append({to_device_stream, Copy{source, buffer, value.bytes}});
    }
    return buffer.advanced(ref.offset);
  }

  void exchange(const std::vector<PendingMessage>& pending) {
    // Links alternate between two communicators, so that one neighbour's traffic does not queue behind the other's.
    const auto [low, high] = std::minmax(pipeline_rank_, pending.front().peer);
    const bool odd = (high == low + 1 ? low : high) % 2 == 1;
    Exchange exchange{context_.communicators.links(odd)};
    for (const auto& [send, peer, value, microbatch] : pending) {
      exchange.messages.push_back({send, peer, locate({value}, microbatch), outline_.values[value].bytes});
      if (send) sent_.push_back(exchange.messages.back().data.slot);
    }
    append({communicator_stream(exchange.communicator), exchange});
  }

  void perform(const Action& action) {
    const int microbatch = action.microbatch;
    for (const auto& [section, code] : messages_.code.at({action.pass, action.stage})) {
      ++now_.visit;
      int last_call = -1;
      const Overloaded add{
          [&](const RoutineCall& outlined) {
            Call call{.routine = own_routine(outlined.routine)};
            call.bindings.reserve(outlined.values.size());
            for (const int value : outlined.values) call.bindings.push_back(locate({value}, microbatch));
            last_call = symbolic_.size();
            append({compute_stream, std::move(call)});
          },
          [&](const Communication& both) {
            Collective collective = both.collective;
            const auto [known, is_new] = communicators_.try_emplace(both.axes);
            if (is_new) known->second = context_.communicators.along(both.axes);
            collective.communicator = known->second;
            collective.in = locate(collective.in, microbatch);
            collective.out = locate(collective.out, microbatch);
            append({communicator_stream(collective.communicator), collective});
          },
          [&](const Transfer& transfer) {
            if (messages_.pipeline_ranks[transfer.to_stage][microbatch] != pipeline_rank_) return;
            const bool to_host = outline_.values[transfer.to.slot].role == Role::result;
            append({to_host ? to_host_stream : compute_stream,
                    Copy{locate(transfer.from, microbatch), locate(transfer.to, microbatch), transfer.bytes}});
          }};
      for (const auto& part : *code) std::visit(add, part);
      if (last_call < 0) continue;
      std::get<Call>(symbolic_.program.instructions[last_call].operation).performs =
          work_of(action.pass, section, microbatch);
    }
  }

  int own_routine(int routine) {
    const auto [found, is_new] = routines_.try_emplace(routine, symbolic_.program.routines.size());
    if (is_new) symbolic_.program.routines.push_back(outline_.routines[routine]);
    return found->second;
  }

  // Derived from the code and the stages' ranks alone, so that the verifier's check of the schedule is independent.
  void expect_all_work() {
    const auto is_call = [](const auto& part) { return std::holds_alternative<RoutineCall>(part); };
    for (const auto& [part, code] : outline_.code) {
      const auto [pass, section] = part;
      for (int microbatch = 0; microbatch < messages_.timed.schedule.microbatches; ++microbatch) {
        const bool here = messages_.pipeline_ranks[context_.sharded.stage_of[section]][microbatch] == pipeline_rank_;
        if (!here || std::ranges::none_of(code, is_call)) continue;
        for (const Work& work : work_of(pass, section, microbatch)) symbolic_.program.work.push_back(work);
      }
    }
  }

  const Context& context_;
  const OutlinedCode& outline_;
  const MessageSchedule& messages_;
  int pipeline_rank_;
  SymbolicProgram symbolic_;
  ProgramPoint now_;
  int64_t time_ = 0;
  std::unordered_map<int64_t, Ref> activations_;  // By microbatch and value.
  std::map<Axes, int> communicators_;
  std::map<int, int> routines_;  // From the outline's numbers to the program's.
  std::vector<int> sent_;        // Buffers whose sends may be in flight until the action ends.
};

}  // namespace

std::function<SymbolicProgram(int)> symbolic_programs(const Context& context, OutlinedCode outline,
                                                      TimedSchedule timed) {
  const auto messages = std::make_shared<const MessageSchedule>(context, std::move(outline), std::move(timed));
  return [&context, messages](int pipeline_rank) {
    return SymbolicWriter(context, messages->outline, *messages, pipeline_rank)
        .run(messages->timed.schedule.actions[pipeline_rank]);
  };
}

}  // namespace tessera::lowering
