#include "../checks.hpp"
#include "tessera/core/units.hpp"

namespace tessera::check {

using namespace kernels;

Kernels attentions(const AttentionShape& shape, const AttentionForm& form) {
  return {Attention{.shape = shape, .qkv = present, .out = present, .statistics = present, .form = form},
          AttentionBackward{.shape = shape,
                            .qkv = present,
                            .out = present,
                            .statistics = present,
                            .dout = present,
                            .dqkv = present,
                            .form = form,
                            .dkv = form.kv}};
}

Rope rope(const AttentionShape& shape, bool inverse) {
  return with_operands(Rope{.shape = shape, .inverse = inverse, .rotation = {.positions = omitted}});
}

namespace {

void add_attention_forms(Cases& cases, DType type) {
  const AttentionShape tiny{3, 5, 2, 1, 6, type}, odd{3, 150, 4, 2, 8, type}, long_row{1, 1100, 1, 1, 16, type};
  for (const AttentionShape& shape : {tiny, odd, {2, 256, 4, 1, 64, type}}) {
    add(cases, with_operands(Rope{.shape = shape, .inverse = shape == odd, .rotation = {.position_limit = 300}}));
    add(cases, attentions(shape, {.positions = present}));
    add(cases, attentions(shape, {.causal = false, .scale = 0.2F}));
  }
  for (const auto& [width, partial] : {Sizes{6, 2}, {64, 16}, {64, 12}}) {
    const Rotation rotation{.position_limit = 9, .partial = partial};
    add(cases, with_operands(Rope{.shape = {2, 5, 4, 2, width, type}, .inverse = partial == 12, .rotation = rotation}));
  }
  add(cases, attentions(long_row, {.positions = present}));
  add(cases, attentions({1, 530, 1, 1, 16, type}, {.window = 100}));
  for (const int64_t window : {1, 37}) add(cases, attentions(odd, {.window = window}));
  add(cases, attentions(odd, {.window = 20, .scale = 0.5F, .positions = present}));
  add(cases, attentions({2, 70, 4, 2, 8, type}, {.causal = false, .kv = present, .keys = 33}));
  add(cases, attentions({2, 70, 2, 1, 8, type}, {.kv = present, .keys = 300, .query_offset = present}));
  add(cases, attentions({1, 100, 1, 1, 8, type},
                        {.window = 90, .positions = present, .kv = present, .keys = 1100, .query_offset = present}));
}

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
    for (const Kernels& list : {Kernels{rope(shape, false), rope(shape, true)}, attentions(shape)}) {
      add(cases, list);
      if (shape == aligned) add_unaligned(cases, list);
    }
  }
  const AttentionShape peaked{2, 150, 2, 1, 16, type};  // Its scores pass 88, where exp overflows in fp32.
  add(cases, attentions(peaked), 6);
  add(cases, attentions(peaked, {.positions = present}), 6);
  add_attention_forms(cases, type);
}

void add_attention_gradients(Cases& cases) {
  in_each_type<add_attention>(cases);
  // Each grant holds what cuDNN needs for one key head, and less than the fp32 gradients of one sample's queries.
  cases.push_back({.kernel = attentions({2, 66, 16, 8, 64, DType::bf16}).back(), .gpu_workspace_bytes = 224 * KiB});
  cases.push_back({.kernel = attentions({1, 128, 6, 6, 64, DType::bf16}).back(), .gpu_workspace_bytes = 128 * KiB});
  // These hold less than the scores of one key head, so they go to cuDNN in tiles.
  for (const bool causal : {true, false}) {
    cases.push_back({.kernel = attentions({2, 768, 4, 2, 16, DType::bf16}, {.causal = causal}).back(),
                     .gpu_workspace_bytes = 1200 * KiB});
  }
}

void attend(const AttentionBackward& k) { run_reference(k.forward()); }

// The random positions become the lengths of documents. Every third is short, and so is the last.
template <class K>
void choose_documents(const K& k, Inputs& inputs) {
  const int64_t keys = k.geometry().keys();
  if (k.form.query_offset) inputs.set(k.form.query_offset, static_cast<int32_t>(keys - k.shape.sequence - 3));
  if (!k.form.positions) return;
  mark_documents(inputs.indices(k.form.positions), keys);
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
  return {
      .add_cases = in_each_type<add_attention>, .adjust_inputs = choose_documents, .tolerance = attention_tolerance};
}

Checks<AttentionBackward> checks(const AttentionBackward&) {
  return {.add_cases = add_attention_gradients,
          .adjust_inputs = choose_documents,
          .fill_saved = attend,
          .tolerance = attention_tolerance};
}

}  // namespace tessera::check
