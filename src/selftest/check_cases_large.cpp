#include <algorithm>

#include "tessera/selftest/check_cases.hpp"

namespace tessera {
namespace check {
namespace {

using namespace kernels;

struct Model {
  int64_t width, heads, kv_heads, hidden, vocabulary, sequence;
  bool llama;

  int64_t padded_vocabulary() const { return round_up(vocabulary, 128); }
  AttentionShape attention_shape(int64_t tokens, DType type) const {
    const int64_t length = std::min(sequence, tokens);
    return {tokens / length, length, heads, kv_heads, width / heads, type};
  }
};

constexpr Model gpt2{768, 12, 12, 3072, 50257, 1024, false};
constexpr Model qwen{1536, 12, 2, 8960, 151936, 2048, true};

void add_linear(Cases& cases, int64_t tokens, int64_t inputs, int64_t outputs, DType type, bool bias) {
  cases.push_back({forward_matmul(tokens, inputs, outputs, type, bias)});
  cases.push_back({input_gradient_matmul(tokens, inputs, outputs, type)});
  cases.push_back({weight_gradient_matmul(tokens, inputs, outputs, type)});
}

void add_block_matmuls(Cases& cases, const Model& model, int64_t tokens, DType type) {
  add_linear(cases, tokens, model.width, model.attention_shape(tokens, type).qkv_width(), type, true);
  add_linear(cases, tokens, model.width, model.width, type, !model.llama);
  add_linear(cases, tokens, model.width, (model.llama ? 2 : 1) * model.hidden, type, !model.llama);
  add_linear(cases, tokens, model.hidden, model.width, type, !model.llama);
}

void add_head(Cases& cases, const Model& model, int64_t rows, DType type) {
  add_linear(cases, rows, model.width, model.padded_vocabulary(), type, false);
  cases.push_back({cross_entropy(rows, model.padded_vocabulary(), model.vocabulary, type, true)});
}

void add_other_kernels(Cases& cases, const Model& model, int64_t tokens, DType type) {
  const AttentionShape shape = model.attention_shape(tokens, type);
  const NormOptions options{
      .centred = !model.llama, .bias = !model.llama, .branch = true, .residual = true, .sums = !model.llama};
  const int64_t stream = tokens * model.width, hidden = tokens * model.hidden, weights = model.width * model.hidden;
  const int64_t table = model.padded_vocabulary();
  std::vector<Kernel> list = {norm(tokens, model.width, type, options),
                              norm_backward(tokens, model.width, type, options), attention(shape),
                              attention_backward(shape), ColumnSum{tokens, shape.qkv_width(), type, present, present}};
  if (model.llama) {
    list.insert(list.end(), {rope(shape, false), head_norm(shape), head_norm_backward(shape),
                             SwiGlu{tokens, model.hidden, type, present, present},
                             SwiGluBackward{tokens, model.hidden, type, present, present, present}});
  } else {
    list.insert(list.end(),
                {Gelu{hidden, type, present, present},
                 GeluBackward{hidden, type, present, present, present, present, model.hidden},
                 ColumnSum{tokens, model.width, type, present, present},
                 AddRow{tokens, model.width, type, present, present, present},
                 dropout(shape.samples, shape.sequence, model.width, 0.1F, type),
                 Add{stream, DType::f32, type, present, present, present},
                 Convert{stream, DType::f32, type, present, present}, embed(tokens, model.width, table, type)});
  }
  if (type == DType::bf16) {
    if (!model.llama) list.emplace_back(embed_backward(tokens, model.width, table));
    list.insert(list.end(), {Zero{4 * weights, present}, Sum{weights, true, present, present},
                             optimizer_step(weights, Optimizer::adamw, 1, true)});
  }
  for (const Kernel& kernel : list) cases.push_back({kernel});
}

// What the last of four tensor-parallel ranks runs beside the kernels of an unsplit model.
void add_shard_kernels(Cases& cases, const Model& model, int64_t tokens, int64_t head_rows, DType type) {
  constexpr int32_t parts = 4;
  const AttentionShape shape = model.attention_shape(tokens, type);
  const int64_t columns = model.width / parts;
  const CrossEntropy head =
      shard_of(cross_entropy(head_rows, model.padded_vocabulary() / parts, model.vocabulary, type, true), parts);
  std::vector<Kernel> list = piece_kernels({tokens, parts, {columns * size_of(type)}});
  list.insert(list.end(), {log_sum_exp(head), head, KeepFirst{tokens * model.width * size_of(type), present, present},
                           Add{tokens * model.width, type, type, present, present, present},
                           shard_of(dropout(shape.samples, shape.sequence, columns, 0.1F, type), model.width)});
  for (const Kernel& kernel : list) {
    cases.push_back(
        {.kernel = kernel,
         .part = std::holds_alternative<Regroup>(kernel) || std::holds_alternative<Add>(kernel) ? 0 : parts - 1});
  }
}

// Every size is a multiple of `blocks`. A block's is no power of two, so an index that wraps finds other values.
std::vector<Kernel> kernels_of_blocks(int64_t blocks) {
  constexpr DType type = DType::bf16;
  constexpr int64_t columns = 1536;
  const int64_t rows = 1344 * blocks;
  const NormOptions options{.centred = true, .bias = true, .branch = true, .residual = true, .sums = true};
  const AttentionShape shape{21 * blocks, 64, 12, 6, 64, type};
  std::vector<Kernel> list = elementwise_kernels(rows, columns, type);
  list.insert(
      list.end(),
      {Zero{2 * rows * columns, present}, dropout(rows, 2, columns / 2, 0.1F, type),
       shard_of(dropout(rows, 2, columns / 2, 0.1F, type), columns), forward_matmul(rows, 64, columns, type, true),
       input_gradient_matmul(rows, 64, columns, type), embed(rows, columns, 1000, type),
       norm(rows, columns, type, options), norm_backward(rows, columns, type, options), rope(shape, false),
       attention(shape), attention_backward(shape), ColumnSum{rows, columns, type, present, present},
       Sum{rows * columns, true, present, present}, cross_entropy(41 * blocks, 50304, 50257, type, true),
       optimizer_step(rows * columns, Optimizer::adamw, 1, true),
       log_sum_exp(cross_entropy(41 * blocks, 50304, 50257, type, false)),
       Slice{{rows, 2, {columns / 2, columns / 2}}, present, present, present}});
  return list;
}

}  // namespace

// The reference products set the pace, so the widest ones get fewer tokens.
std::vector<KernelCase> full_cases() {
  Cases cases;
  for (const DType type : {DType::bf16, DType::f32}) {
    add_block_matmuls(cases, gpt2, 2048, type);
    add_head(cases, gpt2, 256, type);
    add_shard_kernels(cases, gpt2, 2048, 256, type);
    for (const Model& model : {gpt2, qwen}) add_other_kernels(cases, model, 2048, type);
    add_full_network_cases(cases, 16, type);
  }
  add_block_matmuls(cases, qwen, 1024, DType::bf16);
  add_head(cases, qwen, 64, DType::bf16);
  return cases;
}

std::vector<KernelCase> huge_cases() {
  const std::vector<Kernel> block = kernels_of_blocks(1), enlarged = kernels_of_blocks(1050);
  Cases cases;
  for (size_t i = 0; i < block.size(); ++i) {
    cases.push_back({.kernel = block[i], .in_place = in_place_pair(block[i]).has_value(), .enlarged = enlarged[i]});
  }
  return cases;
}

}  // namespace check

std::vector<KernelCase> timing_cases(int64_t tokens) {
  using namespace check;
  Cases cases;
  const auto add_model = [&](const Model& model, DType type) {
    add_block_matmuls(cases, model, tokens, type);
    add_head(cases, model, tokens / 4, type);
    add_other_kernels(cases, model, tokens, type);
  };
  add_model(gpt2, DType::bf16);
  add_model(qwen, DType::bf16);
  add_shard_kernels(cases, qwen, tokens, tokens / 4, DType::bf16);
  add_model(gpt2, DType::f32);
  add_full_network_cases(cases, 128, DType::f32);
  return cases;
}

}  // namespace tessera
