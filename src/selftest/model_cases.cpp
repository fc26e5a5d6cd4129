#include <algorithm>

#include "cases/checks.hpp"

// The cases at the sizes of real models: those of `--sizes full`, `--sizes huge` and `--time`.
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

void add_linear(Cases& cases, int64_t tokens, int64_t inputs, int64_t outputs, DType type, Ref bias) {
  cases.push_back({forward_matmul(tokens, inputs, outputs, type, bias)});
  cases.push_back({input_gradient_matmul(tokens, inputs, outputs, type)});
  cases.push_back({weight_gradient_matmul(tokens, inputs, outputs, type)});
}

void add_block_matmuls(Cases& cases, const Model& model, int64_t tokens, DType type) {
  const Ref bias = present_if(!model.llama);
  add_linear(cases, tokens, model.width, model.attention_shape(tokens, type).qkv_width(), type, present);
  add_linear(cases, tokens, model.width, model.width, type, bias);
  add_linear(cases, tokens, model.width, (model.llama ? 2 : 1) * model.hidden, type, bias);
  add_linear(cases, tokens, model.hidden, model.width, type, bias);
  if (is_bf16(type)) add(cases, fused_matmuls(tokens, model.width, model.hidden, model.llama));
}

void add_head(Cases& cases, const Model& model, int64_t rows, DType type) {
  add_linear(cases, rows, model.width, model.padded_vocabulary(), type, omitted);
  cases.push_back({cross_entropy(rows, model.padded_vocabulary(), model.vocabulary, type)});
}

void add_once(Cases& cases, std::initializer_list<Kernels> lists) {
  for (const Kernels& list : lists) {
    for (const Kernel& kernel : list) cases.push_back({kernel});
  }
}

void add_other_kernels(Cases& cases, const Model& model, int64_t tokens, DType type) {
  const AttentionShape shape = model.attention_shape(tokens, type);
  const NormOptions options{
      .centred = !model.llama, .bias = !model.llama, .branch = true, .residual = true, .sums = !model.llama};
  const int64_t stream = tokens * model.width, weights = model.width * model.hidden, table = model.padded_vocabulary();
  const LineShape rows{tokens, model.width, 1, type};
  add_once(cases, {{norm(tokens, model.width, type, options), norm_backward(tokens, model.width, type, options)},
                   attentions(shape),
                   each_with_operands(ChannelSum{.shape = {tokens, shape.qkv_width(), 1, type}})});
  if (model.llama) {
    add_once(cases, {Kernels{rope(shape)}, attentions(shape, {.positions = present}), head_norms(shape),
                     swiglus(tokens, model.hidden, type)});
  } else {
    add_once(cases,
             {biased_gelus(tokens, model.hidden, type),
              {dropout(shape.samples, shape.sequence, model.width, 0.1F, type)},
              each_with_operands(ChannelSum{.shape = rows}, AddChannels{.shape = rows},
                                 Add{.count = stream, .type = DType::f32, .b_type = type},
                                 Convert{.count = stream, .in_type = DType::f32, .out_type = type},
                                 Embed{.tokens = tokens, .width = model.width, .rows = table, .table_type = type})});
  }
  if (type != DType::bf16) return;  // The rest are the same in every precision.
  if (!model.llama)
    cases.push_back({with_operands(EmbedBackward{.tokens = tokens, .width = model.width, .rows = table})});
  add_once(cases, {each_with_operands(Zero{.bytes = 4 * weights}, Sum{.count = weights, .squares = true}),
                   {optimizer_step(weights, Optimizer::adamw)}});
}

// Of the feed-forward half of a block, which has the widest operands.
void add_fp8_kernels(Cases& cases, const Model& model, int64_t tokens, bool one_scale) {
  using Source = Quantize::Source;
  const Fp8Scales scales = one_scale ? Fp8Scales::tensor : Fp8Scales::strips;
  const NormOptions options{.branch = true, .residual = true, .narrow = scales};
  add_once(
      cases,
      {fp8_matmuls(tokens, model.width, 2 * model.hidden, one_scale),
       fp8_matmuls(tokens, model.hidden, model.width, one_scale),
       {norm(tokens, model.width, DType::bf16, options), norm_backward(tokens, model.width, DType::bf16, options),
        quantize({tokens, model.width, scales}, Source::rounded, true, true),
        quantize({tokens, model.width, scales}, Source::plain, true, true),
        quantize({tokens, model.hidden, scales}, Source::swiglu, true, true),
        quantize({tokens, 2 * model.hidden, scales}, Source::swiglu_gradient, true, true),
        quantize({model.width, model.hidden, one_scale ? scales : Fp8Scales::tiles}, Source::plain, false, true)}});
}

// What the last of four tensor-parallel ranks runs beside the kernels of an unsplit model.
void add_shard_kernels(Cases& cases, const Model& model, int64_t tokens, int64_t head_rows, DType type) {
  constexpr int32_t parts = 4;
  const AttentionShape shape = model.attention_shape(tokens, type);
  const int64_t columns = model.width / parts;
  const CrossEntropy head =
      shard_of(cross_entropy(head_rows, model.padded_vocabulary() / parts, model.vocabulary, type), parts);
  Kernels list = piece_kernels({tokens, parts, {columns * size_of(type)}});
  list.insert(list.end(),
              {log_sum_exp(head), head, with_operands(KeepFirst{.bytes = tokens * model.width * size_of(type)}),
               with_operands(Add{.count = tokens * model.width, .type = type, .b_type = type}),
               shard_of(dropout(shape.samples, shape.sequence, columns, 0.1F, type), model.width)});
  const auto is_part = [](const Operand& operand) { return operand.elements.content == Content::part; };
  for (const Kernel& kernel : list) {
    cases.push_back({.kernel = kernel, .part = std::ranges::any_of(operands_of(kernel), is_part) ? parts - 1 : 0});
  }
}

// A small classifier's layers, and those of a U-Net, which has an eighth as many samples.
void add_network_kernels(Cases& cases, int64_t samples, DType type) {
  const int64_t fields = samples / 8;
  const LineShape field{fields, 32, 64 * 64, type};
  add_once(cases,
           {convolutions(square(samples, 1, 32, {28, 3, 1, 1}, type), Fusion::fused),
            max_poolings(square(samples, 32, 32, {28, 2, 2, 0}, type), Fusion::fused),
            convolutions(square(samples, 32, 64, {14, 3, 1, 1}, type), Fusion::fused),
            max_poolings(square(samples, 64, 64, {14, 2, 2, 0}, type), Fusion::fused),
            convolutions(square(fields, 32, 32, {64, 3, 1, 1}, type), Fusion::plain),
            convolutions(square(fields, 64, 128, {32, 3, 2, 1}, type), Fusion::plain),
            convolutions(square(fields, 32, 1, {64, 1, 1, 0}, type), Fusion::plain),
            mean_poolings(square(fields, 32, 32, {64, 2, 2, 0}, type)),
            max_poolings(square(fields, 32, 32, {64, 3, 2, 1}, type), Fusion::plain),
            activations(ActivationFunction::relu, field.elements(), type),
            activations(ActivationFunction::gelu, field.elements(), type), group_norms(field, 8),
            batch_norms(field, 1, Fusion::fused), mode_mixings(fields, 32, 32, 144),
            convolutions({fields, 32, 32, {{32, 7, 1, 3}, {32, 7, 1, 3}}, type, 32}, Fusion::plain),
            convolutions({fields, 8, 16, {{16, 3, 1, 1}, {16, 3, 1, 1}, {16, 3, 1, 1}}, type}, Fusion::plain),
            upsamplings(fields * 32 * 32, 32, 2, type), softmaxes(field),
            each_with_operands(AddChannels{.shape = field}, ChannelSum{.shape = field},
                               RegressionLoss{.samples = fields, .width = field.length * field.inner, .type = type})});
}

// Every size is a multiple of `blocks`. A block's is no power of two, so an index that wraps finds other values.
Cases cases_of_blocks(int64_t blocks) {
  constexpr DType type = DType::bf16;
  constexpr int64_t columns = 1536;
  const int64_t rows = 1344 * blocks, count = rows * columns;
  const NormOptions options{.centred = true, .bias = true, .branch = true, .residual = true, .sums = true};
  const AttentionShape shape{21 * blocks, 64, 12, 6, 64, type};
  const Dropout whole = dropout(rows, 2, columns / 2, 0.1F, type);
  const CrossEntropy loss = cross_entropy(41 * blocks, 50304, 50257, type);
  Cases cases;
  add_once(cases,
           {elementwise_kernels(rows, columns, type),
            biased_gelus(rows, columns, type),
            swiglus(rows, columns, type),
            attentions(shape),
            {activations(ActivationFunction::gelu_tanh, count, type).back(), whole, shard_of(whole, columns),
             forward_matmul(rows, 64, columns, type, present), input_gradient_matmul(rows, 64, columns, type),
             norm(rows, columns, type, options), norm_backward(rows, columns, type, options), loss, log_sum_exp(loss),
             optimizer_step(count, Optimizer::adamw)},
            each_with_operands(
                Zero{.bytes = 2 * count}, Embed{.tokens = rows, .width = columns, .rows = 1000, .table_type = type},
                Rope{.shape = shape, .rotation = {.positions = omitted}}, ChannelSum{.shape = {rows, columns, 1, type}},
                Sum{.count = count, .squares = true}, Slice{.shape = {rows, 2, {columns / 2, columns / 2}}})});
  return cases;
}

}  // namespace

// The reference matmuls take most of the time, so the widest ones get fewer tokens.
std::vector<KernelCase> full_cases() {
  Cases cases;
  for (const DType type : {DType::bf16, DType::f32}) {
    add_block_matmuls(cases, gpt2, 2048, type);
    add_head(cases, gpt2, 256, type);
    add_shard_kernels(cases, gpt2, 2048, 256, type);
    for (const Model& model : {gpt2, qwen}) add_other_kernels(cases, model, 2048, type);
    add_network_kernels(cases, 16, type);
    add_once(cases,
             {delta_rules({1, 512, 4, 2, 128, 128, type}, true), expert_kernels({512, 8, 2, 1024}, 2048, 768, type)});
  }
  add_block_matmuls(cases, qwen, 1024, DType::bf16);
  add_head(cases, qwen, 64, DType::bf16);
  for (const bool one_scale : {false, true}) add_fp8_kernels(cases, qwen, 256, one_scale);
  return cases;
}

std::vector<KernelCase> huge_cases() {
  Cases cases = cases_of_blocks(1);
  const Cases enlarged = cases_of_blocks(1050);
  for (size_t i = 0; i < cases.size(); ++i) {
    cases[i].in_place = in_place_pair(cases[i].kernel).has_value();
    cases[i].enlarged = enlarged[i].kernel;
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
  for (const bool one_scale : {false, true}) add_fp8_kernels(cases, qwen, tokens, one_scale);
  add_shard_kernels(cases, qwen, tokens, tokens / 4, DType::bf16);
  add_once(cases, {delta_rules({1, tokens, 16, 2, 128, 128, DType::bf16}, false)});
  add_model(gpt2, DType::f32);
  add_network_kernels(cases, 128, DType::f32);
  return cases;
}

}  // namespace tessera
