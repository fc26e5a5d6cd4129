#pragma once

#include <cmath>

#include "tessera/kernels/shapes.hpp"

// Batch norm in steps, between which ranks that share a group of samples add up their sums. Gains, biases and
// statistics are f32.
namespace tessera::kernels {

// Of one channel in one group. In f64, a variance survives being a difference of these.
struct ChannelSums {
  double count, first, second;

  TESSERA_SHARED double mean() const { return count > 0 ? first / count : 0; }
  // Keeps a NaN.
  TESSERA_SHARED double variance() const {
    const double difference = count > 0 ? second / count - mean() * mean() : 0;
    return difference < 0 ? 0 : difference;
  }
};

struct ChannelStatistics {
  float mean, rstd;
  float share;  // Each element's part in the two: 1 / count, or 0 if they are the running statistics.
};

// A tensor [samples, channels, pixels], whose samples belong to groups.
struct GroupedBatch {
  LineShape shape;
  int64_t groups = 1;
  // Optional i32 [samples]. Each sample's group is its number modulo `groups`, and `unscored` marks padding, which is
  // in no group and is normalised to zeros. Without it, there is one group.
  Ref members;

  TESSERA_SHARED int64_t planes() const { return shape.outer * shape.length; }
  // Where a plane's channel is among the sums and the statistics, or -1 for padding.
  TESSERA_SHARED int64_t entry_of(int64_t plane) const {
    const int64_t group = members ? members.as<int32_t>()[plane / shape.length] : 0;
    return group < 0 ? -1 : group % groups * shape.length + plane % shape.length;
  }
  Elements sums() const { return reals(DType::f64, groups * shape.length * 3); }
  Elements statistics() const { return floats(groups * shape.length * 3); }

  static void operands(auto& own, auto&& visit) {
    visit("members", own.members, Access::read, indices(own.shape.outer, own.groups));
  }
  std::string details() const { return shape.details() + (members ? format_text(" groups={}", {groups}) : ""); }
  bool operator==(const GroupedBatch&) const = default;
};

// The sums of x and x^2. With dy, they are those of dy and of dy times the normalised x.
struct BatchSums {
  static constexpr const char* name = "batch_sums";
  static constexpr Category category = Category::norm;
  GroupedBatch batch;
  Ref x;
  Ref dy, statistics;  // Both or neither.
  Ref sums;
  Ref dgain, dbias;     // Each is optional, with dy. Added to.
  Workspace workspace;  // A ChannelSums for each plane.

  int64_t workspace_bytes() const { return batch.planes() * static_cast<int64_t>(sizeof(ChannelSums)); }
  // From the planes' sums in the workspace.
  TESSERA_SHARED void add_up(int64_t channel) const {
    const int64_t channels = batch.shape.length;
    for (int64_t group = 0; group < batch.groups; ++group) sums.as<ChannelSums>()[group * channels + channel] = {};
    double first = 0, second = 0;
    for (int64_t plane = channel; plane < batch.planes(); plane += channels) {
      const int64_t entry = batch.entry_of(plane);
      if (entry < 0) continue;
      const ChannelSums own = workspace.memory.as<ChannelSums>()[plane];
      ChannelSums& total = sums.as<ChannelSums>()[entry];
      total = {total.count + own.count, total.first + own.first, total.second + own.second};
      first += own.first;
      second += own.second;
    }
    if (dgain) dgain.as<float>()[channel] += static_cast<float>(second);
    if (dbias) dbias.as<float>()[channel] += static_cast<float>(first);
  }

  static void operands(auto& k, auto&& visit) {
    GroupedBatch::operands(k.batch, visit);
    visit("x", k.x, Access::read, reals(k.batch.shape));
    visit("dy", k.dy, Access::read, reals(k.batch.shape));
    visit("statistics", k.statistics, Access::read, k.batch.statistics());
    visit("sums", k.sums, Access::write, k.batch.sums());
    visit("dgain", k.dgain, Access::update, floats(k.batch.shape.length));
    visit("dbias", k.dbias, Access::update, floats(k.batch.shape.length));
  }
  KernelWork work() const { return vector_work(8, batch.shape.elements()); }
  std::string details() const {
    return batch.details() + text_if(dy, " backward") + text_if(dgain, " gain") + text_if(dbias, " bias");
  }
  bool operator==(const BatchSums&) const = default;
};

// For a group norm: gives each channel the sums of the `pool` channels that it shares its statistics with.
struct PoolSums {
  static constexpr const char* name = "pool_sums";
  static constexpr Category category = Category::norm;
  int64_t samples = 0, channels = 0, pool = 0;
  Ref sums;
  Ref gain;  // Optional: each channel's weight.
  Ref pooled;

  TESSERA_SHARED void compute(int64_t entry) const {
    ChannelSums total{};
    for (int64_t other = entry / pool * pool; other < (entry / pool + 1) * pool; ++other) {
      const ChannelSums own = sums.as<ChannelSums>()[other];
      const double weight = gain ? gain.as<float>()[other % channels] : 1;
      total = {total.count + own.count, total.first + weight * own.first, total.second + weight * own.second};
    }
    pooled.as<ChannelSums>()[entry] = total;
  }

  static void operands(auto& k, auto&& visit) {
    visit("sums", k.sums, Access::read, reals(DType::f64, 3 * k.samples * k.channels));
    visit("gain", k.gain, Access::read, floats(k.channels));
    visit("pooled", k.pooled, Access::write, reals(DType::f64, 3 * k.samples * k.channels));
  }
  KernelWork work() const { return {}; }
  std::string details() const {
    return format_text("{}x{} pool={}", {samples, channels, pool}) + text_if(gain, " gain");
  }
  bool operator==(const PoolSums&) const = default;
};

// From sums, or else from a running mean and variance.
struct BatchStatistics {
  static constexpr const char* name = "batch_statistics";
  static constexpr Category category = Category::norm;
  int64_t entries = 0;
  float epsilon = 0;
  Ref sums, mean, variance;
  Ref statistics;

  TESSERA_SHARED void compute(int64_t entry) const {
    const ChannelSums own = sums ? sums.as<ChannelSums>()[entry] : ChannelSums{};
    const double spread = sums ? own.variance() : variance.as<float>()[entry];
    statistics.as<ChannelStatistics>()[entry] = {sums ? static_cast<float>(own.mean()) : mean.as<float>()[entry],
                                                 static_cast<float>(1 / sqrt(spread + epsilon)),
                                                 static_cast<float>(own.count > 0 ? 1 / own.count : 0)};
  }

  static void operands(auto& k, auto&& visit) {
    visit("sums", k.sums, Access::read, reals(DType::f64, 3 * k.entries));
    visit("mean", k.mean, Access::read, floats(k.entries));
    visit("variance", k.variance, Access::read, floats(k.entries));
    visit("statistics", k.statistics, Access::write, floats(3 * k.entries));
  }
  KernelWork work() const { return {}; }
  std::string details() const { return format_text("{}", {entries}) + text_if(mean, " running"); }
  bool operator==(const BatchStatistics&) const = default;
};

// Takes in one group after another, as PyTorch does batches, and passes over those that are empty.
struct RunningStatistics {
  static constexpr const char* name = "running_statistics";
  static constexpr Category category = Category::norm;
  int64_t groups = 0, channels = 0;
  float momentum = 0;
  Ref sums, mean, variance;
  Ref updates;  // One f32, which counts them.

  TESSERA_SHARED void update(int64_t channel) const {
    float &own_mean = mean.as<float>()[channel], &own_variance = variance.as<float>()[channel];
    for (int64_t group = 0; group < groups; ++group) {
      const ChannelSums own = sums.as<ChannelSums>()[group * channels + channel];
      if (own.count == 0) continue;
      const double unbiased = own.variance() * own.count / (own.count > 1 ? own.count - 1 : 1);
      own_mean = static_cast<float>(own_mean + momentum * (own.mean() - own_mean));
      own_variance = static_cast<float>(own_variance + momentum * (unbiased - own_variance));
      if (channel == 0) *updates.as<float>() += 1;
    }
  }

  static void operands(auto& k, auto&& visit) {
    visit("sums", k.sums, Access::read, reals(DType::f64, 3 * k.groups * k.channels));
    visit("mean", k.mean, Access::update, floats(k.channels));
    visit("variance", k.variance, Access::update, floats(k.channels));
    visit("updates", k.updates, Access::update, floats(1));
  }
  KernelWork work() const { return {}; }
  std::string details() const { return format_text("{}x{} momentum={}", {groups, channels, momentum}); }
  bool operator==(const RunningStatistics&) const = default;
};

// y = (x - mean) * rstd * gain + bias
struct BatchNorm {
  static constexpr const char* name = "batch_norm";
  static constexpr Category category = Category::norm;
  GroupedBatch batch;
  Ref x, statistics, gain, bias, y;
  Ref residual;            // Optional, and added to that.
  bool rectified = false;  // A ReLU comes last.

  // Of one plane.
  struct Rule {
    float mean = 0, scale = 0, bias = 0;
    TESSERA_SHARED float operator()(float x) const { return (x - mean) * scale + bias; }
  };
  TESSERA_SHARED Rule rule_of(int64_t plane) const {
    const int64_t entry = batch.entry_of(plane), channel = plane % batch.shape.length;
    if (entry < 0) return {};
    const ChannelStatistics own = statistics.as<ChannelStatistics>()[entry];
    return {own.mean, own.rstd * gain.as<float>()[channel], bias.as<float>()[channel]};
  }

  static void operands(auto& k, auto&& visit) {
    GroupedBatch::operands(k.batch, visit);
    visit("x", k.x, Access::read, reals(k.batch.shape));
    visit("statistics", k.statistics, Access::read, k.batch.statistics());
    visit("gain", k.gain, Access::read, floats(k.batch.shape.length));
    visit("bias", k.bias, Access::read, floats(k.batch.shape.length));
    visit("residual", k.residual, Access::read, reals(k.batch.shape));
    visit("y", k.y, Access::write, reals(k.batch.shape));
  }
  std::pair<Ref, Ref> in_place() const { return {x, y}; }
  KernelWork work() const { return vector_work(5, batch.shape.elements()); }
  std::string details() const { return batch.details() + text_if(residual, " residual") + text_if(rectified, " relu"); }
  bool operator==(const BatchNorm&) const = default;
};

struct BatchNormBackward {
  static constexpr const char* name = "batch_norm_backward";
  static constexpr Category category = Category::norm;
  GroupedBatch batch;
  Ref x, statistics, gain, dy;
  Ref sums;  // Those with dy, over whole groups.
  Ref dx;
  bool pooled = false;  // The sums are PoolSums', and so have the gains in them.

  // Of one plane.
  struct Rule {
    float mean = 0, scale = 0, shift = 0, slope = 0, gain = 0;
    TESSERA_SHARED float operator()(float x, float dy) const {
      return (dy * gain - shift - (x - mean) * slope) * scale;
    }
  };
  TESSERA_SHARED Rule rule_of(int64_t plane) const {
    const int64_t entry = batch.entry_of(plane);
    if (entry < 0) return {};
    const ChannelStatistics own = statistics.as<ChannelStatistics>()[entry];
    const ChannelSums total = sums.as<ChannelSums>()[entry];
    const float factor = gain.as<float>()[plane % batch.shape.length];
    return {own.mean, own.rstd * (pooled ? 1 : factor), static_cast<float>(total.first * own.share),
            static_cast<float>(total.second * own.share * own.rstd), pooled ? factor : 1};
  }

  static void operands(auto& k, auto&& visit) {
    GroupedBatch::operands(k.batch, visit);
    visit("x", k.x, Access::read, reals(k.batch.shape));
    visit("statistics", k.statistics, Access::read, k.batch.statistics());
    visit("gain", k.gain, Access::read, floats(k.batch.shape.length));
    visit("dy", k.dy, Access::read, reals(k.batch.shape));
    visit("sums", k.sums, Access::read, k.batch.sums());
    visit("dx", k.dx, Access::write, reals(k.batch.shape));
  }
  std::pair<Ref, Ref> in_place() const { return {dy, dx}; }
  KernelWork work() const { return vector_work(6, batch.shape.elements()); }
  std::string details() const { return batch.details() + text_if(pooled, " pooled"); }
  bool operator==(const BatchNormBackward&) const = default;
};

}  // namespace tessera::kernels
