#include <fmt/core.h>

#include <span>

#include "tessera/program/print.hpp"

namespace tessera {
namespace {

using namespace kernels;

const char* flag(bool set, const char* text) { return set ? text : ""; }
const char* flag(const Ref& optional, const char* text) { return optional ? text : ""; }

std::string sizes(int64_t rows, int64_t columns, DType type) {
  return fmt::format("{}x{} {}", rows, columns, name_of(type));
}

std::string sizes(const AttentionShape& s) {
  return fmt::format("{}x{} heads={}/{} width={} {}", s.samples, s.sequence, s.heads, s.kv_heads, s.head_width,
                     name_of(s.type));
}

std::string sizes(const Interleaving& s) {
  std::string pieces = fmt::format("{}", s.segments[0]);
  for (const int64_t bytes : std::span(s.segments).subspan(1)) {
    if (bytes > 0) pieces += fmt::format("+{}", bytes);
  }
  return fmt::format("{}x({}) bytes parts={}", s.rows, pieces, s.parts);
}

std::string sizes(const LineShape& s) { return fmt::format("{}x{}", s.outer, sizes(s.length, s.inner, s.type)); }

std::string sizes(const WindowShape& s) {
  return fmt::format("{}x{}x{} to {} kernel={}x{} stride={}x{} padding={}x{}", s.samples, s.channels,
                     sizes(s.rows.size, s.columns.size, s.type), s.out_channels, s.rows.kernel, s.columns.kernel,
                     s.rows.stride, s.columns.stride, s.rows.padding, s.columns.padding);
}

std::string details(const Zero& k) { return fmt::format("{} bytes", k.bytes); }
std::string details(const Convert& k) {
  return fmt::format("{} {} to {}", k.count, name_of(k.in_type), name_of(k.out_type));
}
std::string details(const Add& k) { return fmt::format("{} {}+{}", k.count, name_of(k.type), name_of(k.b_type)); }
std::string details(const AddRow& k) { return sizes(k.rows, k.columns, k.type); }
std::string details(const Gelu& k) { return fmt::format("{} {}", k.count, name_of(k.type)); }
std::string details(const GeluBackward& k) {
  return fmt::format("{} {}{}", k.count, name_of(k.type), flag(k.dx_sums, " sums"));
}
std::string details(const SwiGlu& k) { return sizes(k.rows, k.width, k.type); }
std::string details(const SwiGluBackward& k) { return sizes(k.rows, k.width, k.type); }
std::string details(const Dropout& k) {
  return fmt::format("{}x{} rate={}{}{}", k.samples, sizes(k.rows, k.columns, k.type), k.rate,
                     flag(k.row_part, " some rows"),
                     k.columns == k.whole_columns ? "" : fmt::format(" of {} columns", k.whole_columns));
}
std::string details(const Matmul& k) {
  return fmt::format("{}{} m={} n={} k={} {} to {}{}{}", k.a_transposed ? 'T' : 'N', k.b_transposed ? 'T' : 'N', k.m,
                     k.n, k.k, name_of(k.in_type), name_of(k.out_type), flag(k.bias, " bias"),
                     flag(k.accumulate, " accumulate"));
}
std::string details(const Embed& k) {
  return fmt::format("{} of {}{}", k.tokens, sizes(k.rows, k.width, k.table_type), flag(k.part, " shard"));
}
std::string details(const EmbedBackward& k) {
  return fmt::format("{} of {}{}", k.tokens, sizes(k.rows, k.width, DType::f32), flag(k.part, " shard"));
}
std::string details(const Norm& k) {
  return fmt::format("{} {}{}{}", sizes(k.rows, k.width, k.type), k.centred ? "layer" : "rms",
                     flag(k.branch, " branch"), flag(k.bias, " bias"));
}
std::string details(const NormBackward& k) {
  return fmt::format("{} {}{}{}{}{}{}{}", sizes(k.rows, k.width, k.type), k.centred ? "layer" : "rms",
                     flag(!k.dx, " no input"), flag(!k.dgain, " no gain"), flag(k.dresidual, " residual"),
                     flag(k.dbranch, " branch"), flag(k.dbias, " bias"), flag(k.dx_sums, " sums"));
}
std::string details(const Rope& k) { return sizes(k.shape) + flag(k.inverse, " inverse"); }
std::string details(const Attention& k) { return sizes(k.shape); }
std::string details(const AttentionBackward& k) { return sizes(k.shape); }
std::string details(const ColumnSum& k) { return sizes(k.rows, k.columns, k.type); }
std::string details(const Sum& k) { return fmt::format("{}{}", k.count, flag(k.squares, " squares")); }
std::string details(const LogSumExp& k) {
  return fmt::format("{} classes={}", sizes(k.rows, k.columns, k.type), k.classes);
}
std::string details(const CrossEntropy& k) {
  return fmt::format("{} classes={}{}{}", sizes(k.rows, k.columns, k.type), k.classes,
                     k.log_sums ? fmt::format(" parts={}", k.parts) : "", flag(k.step, " gradient"));
}
std::string details(const OptimizerStep& k) {
  return fmt::format("{} {}{} decay={} clip={}{}", k.count, k.adam ? "adamw" : "sgd",
                     flag(!k.adam && k.first_moment, " momentum"), k.weight_decay, k.clip_norm,
                     flag(k.rounded, " rounded"));
}
std::string details(const Regroup& k) { return sizes(k.shape) + (k.to_parts ? " to parts" : " to whole"); }
std::string details(const Slice& k) { return sizes(k.shape); }
std::string details(const KeepFirst& k) { return fmt::format("{} bytes", k.bytes); }
std::string details(const Activate& k) {
  return fmt::format("{} {} {}", function_name(k.function), k.count, name_of(k.type));
}
std::string details(const ActivateBackward& k) { return details(Activate{k.function, k.count, k.type}); }
std::string details(const AddChannels& k) { return sizes(k.shape); }
std::string details(const ChannelSum& k) { return sizes(k.shape); }
std::string details(const Softmax& k) { return sizes(k.shape); }
std::string details(const SoftmaxBackward& k) { return sizes(k.shape); }
std::string details(const SoftmaxCrossEntropy& k) { return sizes(k.shape) + flag(k.step, " gradient"); }
std::string details(const MeanSquaredError& k) { return sizes(k.samples, k.width, k.type) + flag(k.step, " gradient"); }
std::string details(const GroupNorm& k) { return fmt::format("{} groups={}", sizes(k.shape), k.groups); }
std::string details(const GroupNormBackward& k) {
  return fmt::format("{} groups={}{}{}{}", sizes(k.shape), k.groups, flag(k.dx, " input"), flag(k.dgain, " gain"),
                     flag(k.dbias, " bias"));
}
std::string details(const HeadNorm& k) { return sizes(k.shape); }
std::string details(const HeadNormBackward& k) {
  return sizes(k.shape) + flag(k.dx, " input") + flag(k.dquery_gain, " queries") + flag(k.dkey_gain, " keys");
}
std::string details(const Upsample& k) {
  return fmt::format("{} scale={}{}", sizes(k.rows, k.columns, k.type), k.scale, flag(k.backward, " backward"));
}
std::string details(const JoinRows& k) { return fmt::format("{}x({}+{}) bytes", k.rows, k.left_bytes, k.right_bytes); }
std::string details(const CropRows& k) {
  return fmt::format("{}x{} bytes of {} from {}", k.rows, k.out_bytes, k.in_bytes, k.offset);
}
std::string details(const Convolution& k) {
  return sizes(k.shape) + flag(k.bias, " bias") + flag(k.rectified, " relu");
}
std::string details(const ConvolutionInputGradient& k) { return sizes(k.shape); }
std::string details(const ConvolutionWeightGradient& k) { return sizes(k.shape) + flag(k.dbias, " bias"); }
std::string details(const Pooling& k) { return sizes(k.shape) + (k.maximum ? " max" : " mean"); }
std::string details(const PoolingBackward& k) {
  return details(Pooling{k.shape, k.maximum}) + flag(k.rectified, " relu");
}

}  // namespace

std::string describe(const Kernel& kernel) {
  return fmt::format("{} {}", name_of(kernel), std::visit([](const auto& k) { return details(k); }, kernel));
}

}  // namespace tessera
