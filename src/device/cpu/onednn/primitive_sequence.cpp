#include "primitive_sequence.hpp"

#include "tessera/core/arithmetic.hpp"

namespace tessera::cpu {
namespace {

constexpr int64_t line_bytes = 64;

}  // namespace

bool PrimitiveSequence::add(const dnnl::primitive_desc& primitive, std::span<const Argument> arguments) {
  PrimitiveSequence longer = *this;
  longer.append(primitive, arguments);
  if (longer.used_ + line_bytes > limit_) return false;
  *this = std::move(longer);
  return true;
}

void PrimitiveSequence::append(const dnnl::primitive_desc& primitive, std::span<const Argument> arguments) {
  Step step = step_of(primitive, false);
  if (primitive.workspace_desc().get_size() > 0) {
    if (!largest_places_) largest_places_ = in_scratch(primitive.workspace_desc());
    step.arguments[DNNL_ARG_WORKSPACE] = largest_places_;
  }
  std::vector<Step> after;
  for (const Argument& argument : arguments) {
    const dnnl::memory::desc wanted = primitive.query_md(dnnl::query::exec_arg_md, argument.role);
    const bool direct = wanted == argument.plain && (argument.flow == Flow::in || argument.flow == Flow::out);
    const dnnl::memory memory = step.arguments[argument.role] = direct ? in_operand(argument) : in_scratch(wanted);
    if (direct || argument.flow == Flow::dropped) continue;
    if (argument.flow == Flow::in) {
      steps_.push_back(reorder(in_operand(argument), memory, false, !argument.sliced));
    } else {
      after.push_back(reorder(memory, in_operand(argument), argument.flow == Flow::added, false));
    }
  }
  steps_.push_back(std::move(step));
  steps_.insert(steps_.end(), after.begin(), after.end());
}

dnnl::memory PrimitiveSequence::in_operand(const Argument& argument) {
  const auto slice_bytes = static_cast<int64_t>(argument.sliced ? argument.plain.get_size() : 0);
  placed_.push_back({{argument.plain, engine_, DNNL_MEMORY_NONE}, argument.operand, 0, slice_bytes});
  return placed_.back().memory;
}

dnnl::memory PrimitiveSequence::in_scratch(const dnnl::memory::desc& description) {
  placed_.push_back({{description, engine_, DNNL_MEMORY_NONE}, in_workspace, used_, 0});
  used_ += round_up(static_cast<int64_t>(description.get_size()), line_bytes);
  return placed_.back().memory;
}

PrimitiveSequence::Step PrimitiveSequence::step_of(const dnnl::primitive_desc_base& description, bool once) {
  Step step{.description = description, .once = once};
  if (description.scratchpad_desc().get_size() > 0)
    step.arguments[DNNL_ARG_SCRATCHPAD] = in_scratch(description.scratchpad_desc());
  return step;
}

PrimitiveSequence::Step PrimitiveSequence::reorder(const dnnl::memory& from, const dnnl::memory& to, bool adds,
                                                   bool once) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  dnnl::post_ops sum;
  if (adds) sum.append_sum();
  attributes.set_post_ops(sum);
  Step step = step_of(dnnl::reorder::primitive_desc(from, to, attributes), once);
  step.arguments.insert({{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  return step;
}

void PrimitiveSequence::compile() {
  for (Step& step : steps_) step.primitive = dnnl::primitive(step.description.get());
}

void PrimitiveSequence::run(dnnl::stream& stream, std::span<std::byte* const> operands, std::byte* workspace,
                            int64_t slices) {
  std::byte* const scratch = workspace + (-reinterpret_cast<uintptr_t>(workspace) % line_bytes);
  for (int64_t slice = 0; slice < slices; ++slice) {
    for (const auto& [memory, operand, offset, slice_bytes] : placed_) {
      if (slice > 0 && slice_bytes == 0) continue;
      memory.set_data_handle((operand == in_workspace ? scratch : operands[operand]) + offset + slice * slice_bytes);
    }
    for (const Step& step : steps_) {
      if (slice == 0 || !step.once) step.primitive.execute(stream, step.arguments);
    }
    stream.wait();
  }
}

}  // namespace tessera::cpu
