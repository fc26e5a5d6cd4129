#include "matmul.hpp"

#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <optional>
#include <string_view>
#include <tuple>
#include <unordered_map>

namespace tessera::cpu {
namespace {

struct Primitive {
  dnnl::matmul matmul;
  std::unordered_map<int, dnnl::memory> arguments;
};

auto key_of(const kernels::Matmul& k) {
  return std::tuple(k.m, k.n, k.k, k.a_transposed, k.b_transposed, k.accumulate, k.in_type, k.out_type,
                    static_cast<bool>(k.bias), k.workspace.bytes, k.dense());
}

dnnl::memory::desc describe(int64_t rows, int64_t columns, DType type, bool transposed = false) {
  return {{rows, columns},
          is_bf16(type) ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32,
          transposed ? dnnl::memory::format_tag::ba : dnnl::memory::format_tag::ab};
}

std::optional<Primitive> create(const kernels::Matmul& k, const dnnl::engine& engine) {
  // The thin products of adapters are left to the register tile.
  if (!k.dense() || (k.accumulate && is_bf16(k.out_type))) return std::nullopt;
  const auto a = describe(k.m, k.k, k.in_type, k.a_transposed);
  const auto b = describe(k.k, k.n, k.in_type, k.b_transposed);
  const auto bias = k.bias ? describe(1, k.n, k.out_type) : dnnl::memory::desc();
  const auto c = describe(k.m, k.n, k.out_type);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  if (k.accumulate) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  }
  constexpr bool allow_empty = true;
#if DNNL_VERSION_MAJOR >= 3
  dnnl::matmul::primitive_desc choice(engine, a, b, bias, c, attributes, allow_empty);
#else
  const dnnl::matmul::desc operation(a, b, bias, c);  // next_impl reads it.
  dnnl::matmul::primitive_desc choice(operation, attributes, engine, allow_empty);
#endif
  if (!choice) return std::nullopt;
  // Implementations come fastest first.
  while (static_cast<int64_t>(choice.scratchpad_desc().get_size()) > k.workspace.bytes) {
    if (!choice.next_impl()) return std::nullopt;
  }
  if (std::string_view(choice.impl_info_str()).find("ref") != std::string_view::npos) return std::nullopt;

  Primitive primitive{dnnl::matmul(choice), {}};
  const auto declare = [&](int argument, const dnnl::memory::desc& description) {
    if (description.get_size() == 0) return;
    primitive.arguments.emplace(argument, dnnl::memory(description, engine, DNNL_MEMORY_NONE));
  };
  declare(DNNL_ARG_SRC, a);
  declare(DNNL_ARG_WEIGHTS, b);
  declare(DNNL_ARG_BIAS, bias);
  declare(DNNL_ARG_DST, c);
  declare(DNNL_ARG_SCRATCHPAD, choice.scratchpad_desc());
  return primitive;
}

// Each instruction set's value holds the bits of those that it includes.
bool processor_has(dnnl::cpu_isa set) {
  const auto needed = static_cast<unsigned>(set);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
}

}  // namespace

// Plain AVX-512 only emulates bf16, slowly.
bool processor_multiplies_bf16() { return processor_has(dnnl::cpu_isa::avx512_core_bf16); }
bool processor_has_amx() { return processor_has(dnnl::cpu_isa::avx512_core_amx); }

struct OneDnnMatmuls::State {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  std::map<decltype(key_of({})), std::optional<Primitive>> primitives;
};

OneDnnMatmuls::OneDnnMatmuls() : state_(std::make_unique<State>()) {}
OneDnnMatmuls::~OneDnnMatmuls() = default;

bool OneDnnMatmuls::prepare(const kernels::Matmul& matmul) {
  auto known = state_->primitives.find(key_of(matmul));
  if (known == state_->primitives.end()) {
    known = state_->primitives.emplace(key_of(matmul), create(matmul, state_->engine)).first;
  }
  return known->second.has_value();
}

void OneDnnMatmuls::run(const kernels::Matmul& matmul) {
  Primitive& primitive = state_->primitives.at(key_of(matmul)).value();
  const auto bind = [&](int argument, const Ref& operand) {
    const auto memory = primitive.arguments.find(argument);
    if (memory != primitive.arguments.end()) memory->second.set_data_handle(operand.address);
  };
  bind(DNNL_ARG_SRC, matmul.a);
  bind(DNNL_ARG_WEIGHTS, matmul.b);
  bind(DNNL_ARG_BIAS, matmul.bias);
  bind(DNNL_ARG_DST, matmul.c);
  bind(DNNL_ARG_SCRATCHPAD, matmul.workspace.memory);
  primitive.matmul.execute(state_->stream, primitive.arguments);
  state_->stream.wait();
}

}  // namespace tessera::cpu
