#pragma once

#include <oneapi/dnnl/dnnl.hpp>
#include <span>
#include <unordered_map>
#include <vector>

#include "tessera/kernels/operand.hpp"

namespace tessera::cpu {

// oneDNN primitives that work on a slice of samples, with the reorders between a kernel's plain operands and the
// layouts that those primitives want. Everything but the operands lies in the kernel's workspace.
class PrimitiveSequence {
 public:
  enum class Flow : uint8_t { in, out, added, dropped };

  struct Argument {
    int role;     // DNNL_ARG_...
    int operand;  // Its place among those given to `run`.
    Flow flow;
    dnnl::memory::desc plain;
    bool sliced;  // Otherwise all slices share it, as they do weights.
  };

  PrimitiveSequence(dnnl::engine engine, int64_t workspace_bytes)
      : engine_(std::move(engine)), limit_(workspace_bytes) {}

  // False, with nothing added, if the workspace is too small for it.
  bool add(const dnnl::primitive_desc& primitive, std::span<const Argument> arguments);
  // Generates the code of all that was added.
  void compile();
  // On `slices` consecutive slices, the first of which starts each operand.
  void run(dnnl::stream& stream, std::span<std::byte* const> operands, std::byte* workspace, int64_t slices);

 private:
  static constexpr int in_workspace = -1;

  struct Placed {
    dnnl::memory memory;
    int operand;
    int64_t offset, slice_bytes;
  };
  struct Step {
    dnnl::primitive_desc_base description;
    std::unordered_map<int, dnnl::memory> arguments;
    bool once;
    dnnl::primitive primitive;
  };

  void append(const dnnl::primitive_desc& primitive, std::span<const Argument> arguments);
  dnnl::memory in_operand(const Argument& argument);
  dnnl::memory in_scratch(const dnnl::memory::desc& description);
  Step step_of(const dnnl::primitive_desc_base& description, bool once);
  Step reorder(const dnnl::memory& from, const dnnl::memory& to, bool adds, bool once);

  dnnl::engine engine_;
  int64_t limit_, used_ = 0;
  std::vector<Placed> placed_;
  std::vector<Step> steps_;
  dnnl::memory largest_places_;  // What a max pooling leaves for its gradient.
};

}  // namespace tessera::cpu
