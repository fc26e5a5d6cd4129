#include <array>
#include <limits>

#include "tessera/core/units.hpp"
#include "tessera/selftest/check_cases.hpp"

namespace tessera::check {
namespace {

using namespace kernels;
using Sizes = std::pair<int64_t, int64_t>;

void add_elementwise(Cases& cases, DType type) {
  for (const auto& [rows, columns] : {Sizes{1, 1}, {1, 7}, {3, 12}, {5, 64}, {7, 1027}, {67, 520}}) {
    for (const Kernel& kernel : elementwise_kernels(rows, columns, type)) add(cases, kernel);
    add(cases, Convert{rows * columns, type, type, present, present});
    add(cases, dropout(rows, 1, columns, 0.25F, type));
  }
  for (const Kernel& kernel : elementwise_kernels(3, 48, type)) {
    add(cases, kernel, 50);
    add_unaligned(cases, kernel);
  }
  for (const float rate : {0.0F, 0.1F, 0.9F}) add(cases, dropout(4, 5, 50, rate, type));
  add_unaligned(cases, dropout(3, 4, 12, 0.5F, type));
}

// Rows of a shard start at every place in a quad of random words, and some have several of the CPU's blocks.
void add_dropout_shards(Cases& cases, DType type) {
  for (const auto& [columns, whole_columns] : {Sizes{1, 3}, {7, 7}, {7, 21}, {8, 8}, {8, 26}, {16, 48}, {515, 1545}}) {
    const Dropout shard = shard_of(dropout(2, 5, columns, 0.25F, type), whole_columns);
    const auto last = static_cast<int32_t>(whole_columns / columns - 1);
    cases.push_back({.kernel = shard, .part = last});
    cases.push_back({.kernel = shard, .in_place = true, .part = last / 2, .row_part = 3});
  }
  // Elements numbered beyond 2^32.
  cases.push_back({.kernel = shard_of(dropout(2, 3, 8, 0.5F, type), 1 << 20), .part = 9, .row_part = 1 << 14});
}

void add_matmuls(Cases& cases, DType in, DType out) {
  using Dimensions = std::array<int64_t, 3>;
  for (const auto& [m, n, k] :
       {Dimensions{1, 9, 1}, {5, 1, 11}, {7, 13, 5}, {20, 12, 36}, {32, 48, 64}, {67, 131, 259}}) {
    for (const int form : {0, 1, 2, 3}) {
      const Matmul plain{m, n, k, form / 2 == 1, form % 2 == 1, false, in, out, present, present, {}, present};
      Matmul biased = plain, accumulating = plain;
      biased.bias = present;
      accumulating.accumulate = true;
      add(cases, plain);
      add(cases, biased);
      if (out == DType::f32) add(cases, accumulating);
      if (m == 32 && form == 1) add_unaligned(cases, biased);
      if (m == 32 && form == 2 && out == DType::f32) add_unaligned(cases, accumulating);
    }
  }
}

void add_norms(Cases& cases, DType type) {
  const auto both = [&](int64_t rows, int64_t width, NormOptions options) {
    add(cases, norm(rows, width, type, options));
    add(cases, norm_backward(rows, width, type, options));
  };
  const NormOptions everything{true, true, true, true, true};
  for (const auto& [rows, width] :
       {Sizes{1, 5}, {301, 48}, {9, 100}, {19, 768}, {5, 1027}, {3, 1536}, {3, 4096}, {2, 16384}, {2, 20000}}) {
    both(rows, width, everything);
    both(rows, width, {});
  }
  for (int bits = 0; bits < 8; ++bits) {
    const bool centred = (bits & 1) != 0, bias = (bits & 2) != 0, branch = (bits & 4) != 0;
    both(6, 40, {centred, bias, branch, true});
    add(cases, norm_backward(6, 40, type, {centred, bias, branch, false, true}));
  }
  // Some of the input, the gain and the bias are frozen.
  for (int bits = 1; bits < 7; ++bits) {
    NormBackward frozen = norm_backward(70, 40, type, {.centred = true, .bias = (bits & 1) != 0, .sums = bits == 5});
    frozen.dgain = present_if((bits & 2) != 0);
    frozen.dx = present_if((bits & 4) != 0);
    add(cases, frozen);
  }
  add_unaligned(cases, norm(3, 48, type, everything));
  add_unaligned(cases, norm_backward(3, 48, type, everything));
}

void add_head_norms(Cases& cases, DType type) {
  const AttentionShape aligned{2, 3, 4, 2, 64, type};
  for (const AttentionShape& shape :
       {AttentionShape{1, 1, 1, 1, 2, type}, {3, 17, 3, 1, 6, type}, {2, 21, 2, 1, 130, type}, aligned}) {
    add(cases, head_norm(shape));
    add(cases, head_norm_backward(shape));
  }
  for (int bits = 1; bits < 7; ++bits) {
    HeadNormBackward frozen = head_norm_backward(aligned);
    frozen.dx = present_if((bits & 1) != 0);
    frozen.dquery_gain = present_if((bits & 2) != 0);
    frozen.dkey_gain = present_if((bits & 4) != 0);
    add(cases, frozen);
  }
  add_unaligned(cases, head_norm(aligned));
  add_unaligned(cases, head_norm_backward(aligned));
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
    for (const Kernel& kernel :
         {Kernel{rope(shape, false)}, {rope(shape, true)}, {attention(shape)}, {attention_backward(shape)}}) {
      add(cases, kernel);
      if (shape == aligned) add_unaligned(cases, kernel);
    }
  }
  const AttentionShape peaked{2, 150, 2, 1, 16, type};  // Its scores pass 88, where exp overflows in fp32.
  add(cases, attention(peaked), 6);
  add(cases, attention_backward(peaked), 6);
}

// Each grant holds what cuDNN needs for one key head, and less than the fp32 gradients of one sample's queries.
void add_sliced_attention(Cases& cases) {
  cases.push_back({.kernel = attention_backward({2, 66, 16, 8, 64, DType::bf16}), .gpu_workspace_bytes = 224 * KiB});
  cases.push_back({.kernel = attention_backward({1, 128, 6, 6, 64, DType::bf16}), .gpu_workspace_bytes = 128 * KiB});
}

void add_embeddings(Cases& cases) {
  for (const auto& [tokens, width] : {Sizes{1, 1}, {13, 5}, {40, 12}, {300, 64}, {9, 1027}, {6, 4104}}) {
    for (const auto& [rows, part] : {std::pair{3, 0}, {37, 2}}) {
      for (const DType type : {DType::f32, DType::bf16}) {
        cases.push_back({.kernel = embed(tokens, width, rows, type), .part = part});
      }
      cases.push_back({.kernel = embed_backward(tokens, width, rows), .part = part});
    }
  }
  for (const DType type : {DType::f32, DType::bf16}) add_unaligned(cases, embed(9, 48, 7, type), 1);
  add_unaligned(cases, embed_backward(9, 48, 7), 1);
  add(cases, Embed{9, 48, 7, {}, DType::f32, present, present, present});
  add(cases, EmbedBackward{9, 48, 7, {}, present, present, present, present});
}

void add_reductions(Cases& cases, DType type) {
  for (const auto& [rows, columns] : {Sizes{1, 3}, {7, 5}, {33, 12}, {1031, 64}, {70, 1027}, {3, 4104}}) {
    add(cases, ColumnSum{rows, columns, type, present, present});
  }
  add_unaligned(cases, ColumnSum{9, 48, type, present, present});
  for (const bool gradient : {false, true}) {
    add(cases, cross_entropy(1, 7, 7, type, gradient));
    for (const auto& [columns, classes] :
         {Sizes{1, 1}, {12, 9}, {128, 3}, {256, 256}, {1027, 1027}, {4160, 4099}, {50304, 50257}}) {
      add(cases, cross_entropy(columns > 5000 ? 3 : 11, columns, classes, type, gradient));
    }
    add(cases, cross_entropy(23, 320, 301, type, gradient), 50);
  }
  add_unaligned(cases, cross_entropy(5, 48, 43, type, true));
}

// Shards that are full, that end in padding and that hold nothing else.
void add_logit_shards(Cases& cases, DType type) {
  const auto add_shard = [&](CrossEntropy shard, int32_t part, double deviation) {
    cases.push_back({.kernel = log_sum_exp(shard), .deviation = deviation, .part = part});
    for (const bool gradient : {false, true}) {
      shard.step = present_if(gradient);
      cases.push_back({.kernel = shard, .deviation = deviation, .part = part});
    }
  };
  for (const auto& [columns, classes] : {Sizes{1, 3}, {7, 9}, {32, 64}, {1027, 3001}, {4160, 4099}}) {
    const CrossEntropy shard = shard_of(cross_entropy(9, columns, classes, type, true), 3);
    for (const int32_t part : {0, 1, 2}) add_shard(shard, part, 1);
  }
  add_shard(shard_of(cross_entropy(3, 25152, 50257, type, true), 2), 1, 1);
  add_shard(shard_of(cross_entropy(23, 160, 301, type, true), 2), 1, 50);
  add_shard(shard_of(cross_entropy(9, 8, 301, type, true), 40), 35, 1);
  const CrossEntropy aligned = shard_of(cross_entropy(5, 48, 91, type, true), 2);
  add_unaligned(cases, aligned, 1);
  add_unaligned(cases, log_sum_exp(aligned), 1);
  add(cases, log_sum_exp(cross_entropy(5, 48, 43, type, false)));
}

void add_pieces(Cases& cases) {
  const Interleaving aligned{5, 3, {64, 16, 32}};
  for (const Interleaving& shape : {Interleaving{1, 1, {2}},
                                    {1, 3, {20006}},
                                    {7, 2, {6}},
                                    {3, 4, {10, 2, 14, 4}},
                                    {4, 2, {16, 8, 8}},
                                    {2, 3, {32, 0, 16}},
                                    {67, 2, {256, 48, 48, 16}},
                                    aligned}) {
    const auto last = static_cast<int32_t>(shape.parts - 1);
    for (const Kernel& kernel : piece_kernels(shape)) {
      cases.push_back({.kernel = kernel, .part = std::holds_alternative<Slice>(kernel) ? last : 0});
      if (shape == aligned) add_unaligned(cases, kernel);
    }
  }
  for (const auto& [left, right] : {Sizes{2, 2}, {6, 20006}, {32, 8}, {48, 16}}) {
    for (const int64_t rows : {1, 5}) {
      add(cases, JoinRows{rows, left, right, present, present, present});
      add(cases, CropRows{rows, left + right, 0, left, present, present});
      add(cases, CropRows{rows, left + right, left, right, present, present});
    }
  }
  add(cases, CropRows{3, 48, 8, 16, present, present});
  add_unaligned(cases, JoinRows{3, 32, 16, present, present, present});
  add_unaligned(cases, CropRows{3, 64, 16, 32, present, present});
  add(cases, Slice{aligned, {}, present, present});
  for (const int64_t bytes : {2, 14, 64, 2054, 70004}) {
    for (const int32_t part : {0, 2}) cases.push_back({.kernel = KeepFirst{bytes, present, present}, .part = part});
  }
  add(cases, KeepFirst{96, {}, present});
  add_unaligned(cases, KeepFirst{96, present, present}, 1);
}

void add_flat_kernels(Cases& cases) {
  for (const int64_t count : {1, 7, 64, 1027, 70004}) {
    add(cases, Zero{count, present});
    for (const bool squares : {false, true}) add(cases, Sum{count, squares, present, present});
  }
  add_unaligned(cases, Zero{96, present});
  add_unaligned(cases, Sum{96, true, present, present});
}

void add_optimizers(Cases& cases) {
  constexpr double infinity = std::numeric_limits<double>::infinity(), nan = std::numeric_limits<double>::quiet_NaN();
  for (const Optimizer optimizer : {Optimizer::adamw, Optimizer::momentum, Optimizer::sgd}) {
    for (const bool rounded : {false, true}) {
      for (const int64_t count : {1, 12, 1027, 40000}) add(cases, optimizer_step(count, optimizer, 1, rounded));
      // Clipping off, and on with a limit that the gradient's norm is below.
      for (const float clip_norm : {0.0F, 100.0F}) add(cases, optimizer_step(64, optimizer, clip_norm, rounded));
    }
    for (const StepTotals totals : {StepTotals{nan, 1}, {infinity, 1}, {1, nan}, {1, infinity}}) {
      cases.push_back({.kernel = optimizer_step(67, optimizer, 1, true), .totals = totals});
    }
  }
  add_unaligned(cases, optimizer_step(96, Optimizer::adamw, 1, true));
}

}  // namespace

std::vector<KernelCase> awkward_cases() {
  Cases cases;
  for (const DType type : {DType::f32, DType::bf16}) {
    add_elementwise(cases, type);
    add_matmuls(cases, type, type);
    add_norms(cases, type);
    add_head_norms(cases, type);
    add_attention(cases, type);
    add_reductions(cases, type);
    add_dropout_shards(cases, type);
    add_logit_shards(cases, type);
    add_network_cases(cases, type);
  }
  add_matmuls(cases, DType::bf16, DType::f32);
  add_sliced_attention(cases);
  add_embeddings(cases);
  add_pieces(cases);
  add_flat_kernels(cases);
  add_optimizers(cases);
  return cases;
}

}  // namespace tessera::check
