#include "checks.hpp"
#include "tessera/core/units.hpp"

namespace tessera::check {

using namespace kernels;

Kernels attentions(const AttentionShape& shape) {
  return each_with_operands(Attention{.shape = shape}, AttentionBackward{.shape = shape});
}

namespace {

void add_attention(Cases& cases, DType type) {
  const AttentionShape aligned{1, 32, 2, 1, 64, type};
  for (const AttentionShape& shape : {AttentionShape{1, 1, 1, 1, 6, type},
                                      {3, 1, 4, 2, 64, type},
                                      {2, 17, 3, 3, 6, type},
                                      {3, 17, 6, 2, 8, type},
                                      {2, 67, 3, 1, 20, type},
                                      {2, 17, 2, 1, 128, type},
                                      {2, 128, 2, 2, 64, type},
                                      {1, 200, 2, 1, 128, type},
                                      {1, 301, 4, 2, 8, type},
                                      {1, 530, 1, 1, 16, type},
                                      aligned}) {
    for (const Kernels& list :
         {each_with_operands(Rope{.shape = shape}, Rope{.shape = shape, .inverse = true}), attentions(shape)}) {
      add(cases, list);
      if (shape == aligned) add_unaligned(cases, list);
    }
  }
  const AttentionShape peaked{2, 150, 2, 1, 16, type};  // Its scores pass 88, where exp overflows in fp32.
  add(cases, attentions(peaked), 6);
}

void add_attention_gradients(Cases& cases) {
  in_each_type<add_attention>(cases);
  // Each grant holds what cuDNN needs for one key head, and less than the fp32 gradients of one sample's queries.
  cases.push_back({.kernel = attentions({2, 66, 16, 8, 64, DType::bf16}).back(), .gpu_workspace_bytes = 224 * KiB});
  cases.push_back({.kernel = attentions({1, 128, 6, 6, 64, DType::bf16}).back(), .gpu_workspace_bytes = 128 * KiB});
}

void attend(const AttentionBackward& k) {
  run_reference(Attention{.shape = k.shape, .qkv = k.qkv, .out = k.out, .statistics = k.statistics});
}

template <class K>
Tolerance attention_tolerance(const K& k, const KernelCase& test, DType output) {
  // An exponent's absolute error is the exponential's relative error. Exponents reach about four deviations.
  if (!is_bf16(k.shape.type)) return usual_tolerance(output, 4 * f32_rounding * 4 * test.deviation * test.deviation);
  // The attention weights and their gradients are rounded too, before they enter a matmul.
  return is_bf16(output) ? Tolerance{2 * bf16_rounding, 32 * bf16_rounding}
                         : Tolerance{bf16_rounding / 4, bf16_rounding};
}

}  // namespace

Checks<Rope> checks(const Rope&) { return {.add_cases = in_each_type<add_attention>}; }

Checks<Attention> checks(const Attention&) {
  return {.add_cases = in_each_type<add_attention>, .tolerance = attention_tolerance};
}

Checks<AttentionBackward> checks(const AttentionBackward&) {
  return {.add_cases = add_attention_gradients, .fill_saved = attend, .tolerance = attention_tolerance};
}

}  // namespace tessera::check
