#include <algorithm>
#include <cmath>

#include "../column_sums.hpp"
#include "../rotation.hpp"
#include "run.hpp"

namespace tessera::cpu {
namespace {

template <class T>
void normalise_group(const kernels::GroupNorm& k, int64_t group) {
  const int64_t channels = k.shape.length / k.groups, area = k.shape.inner, size = channels * area;
  const T* x = k.x.as<T>() + group * size;
  T* y = k.y.as<T>() + group * size;
  const auto average = [&](auto term) { return static_cast<float>(long_sum(size, term) / static_cast<double>(size)); };
  const float mean = average([=](int64_t i) { return float(x[i]); });
  const float variance = average([=](int64_t i) { return (float(x[i]) - mean) * (float(x[i]) - mean); });
  const float rstd = 1 / std::sqrt(variance + k.epsilon);
  k.statistics.as<float>()[2 * group] = mean;
  k.statistics.as<float>()[2 * group + 1] = rstd;
  for (int64_t c = 0; c < channels; ++c) {
    const int64_t channel = group % k.groups * channels + c;
    const float scale = rstd * k.gain.as<float>()[channel], bias = k.bias.as<float>()[channel];
    for_lanes({c * area, (c + 1) * area}, [=](int64_t i) { y[i] = T((float(x[i]) - mean) * scale + bias); });
  }
}

// Leaves each of its planes' terms of dgain and dbias.
template <class T>
void differentiate_group(const kernels::GroupNormBackward& k, int64_t group, float* dgain, float* dbias) {
  const int64_t channels = k.shape.length / k.groups, area = k.shape.inner;
  const float mean = k.statistics.as<float>()[2 * group], rstd = k.statistics.as<float>()[2 * group + 1];
  const auto unit = [=, x = k.x.as<T>()](int64_t i) { return (float(x[i]) - mean) * rstd; };
  const T* dy = k.dy.as<T>();
  const Range planes{group * channels, (group + 1) * channels};
  const auto gain = [&](int64_t plane) { return k.gain.as<float>()[plane % k.shape.length]; };
  float along = 0, shift = 0;
  for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
    const int64_t start = plane * area;
    dgain[plane] =
        static_cast<float>(long_sum(area, [=](int64_t i) { return float(dy[start + i]) * unit(start + i); }));
    dbias[plane] = static_cast<float>(long_sum(area, [=](int64_t i) { return float(dy[start + i]); }));
    along += dgain[plane] * gain(plane) / static_cast<float>(channels * area);
    shift += dbias[plane] * gain(plane) / static_cast<float>(channels * area);
  }
  for (int64_t plane = planes.begin; k.dx && plane < planes.end; ++plane) {
    for_lanes({plane * area, (plane + 1) * area}, [=, own = gain(plane), dx = k.dx.as<T>()](int64_t i) {
      dx[i] = T((float(dy[i]) * own - shift - unit(i) * along) * rstd);
    });
  }
}

template <class T>
void normalise_heads(const kernels::HeadNorm& k, int64_t token) {
  const int64_t width = k.shape.head_width, heads = k.shape.heads + k.shape.kv_heads;
  const T* x = k.x.as<T>() + token * k.shape.qkv_width();
  T* y = k.y.as<T>() + token * k.shape.qkv_width();
  for (int64_t head = 0; head < heads; ++head, x += width, y += width) {
    const float squares = sum_lanes(width, [=](int64_t d) { return float(x[d]) * float(x[d]); });
    const float rstd = 1 / std::sqrt(squares / static_cast<float>(width) + k.epsilon);
    const float* gain = (head < k.shape.heads ? k.query_gain : k.key_gain).as<float>();
    for_lanes(width, [=, offset = k.gain_offset](int64_t d) { y[d] = T(float(x[d]) * rstd * (gain[d] + offset)); });
    k.statistics.as<float>()[token * heads + head] = rstd;
  }
  std::copy_n(x, k.shape.kv_heads * width, y);
  if (k.rotation.table) turn_heads<T>(k.rope(), token);
}

// `dgains` are the queries', then the keys'.
template <class T>
void differentiate_heads(const kernels::HeadNormBackward& k, int64_t token, float* dgains) {
  if (k.rotation.table) {
    turn_heads<T>(k.rope(), token);
    return differentiate_heads<T>(k.after_rope(), token, dgains);
  }
  const int64_t width = k.shape.head_width, heads = k.shape.heads + k.shape.kv_heads;
  int64_t start = token * k.shape.qkv_width();
  for (int64_t head = 0; head < heads; ++head, start += width) {
    const float rstd = k.statistics.as<float>()[token * heads + head];
    const auto unit = [=, x = k.x.as<T>() + start](int64_t d) { return float(x[d]) * rstd; };
    const T* dy = k.dy.as<T>() + start;
    const bool is_query = head < k.shape.heads;
    for_lanes(width, [=, dgain = dgains + (is_query ? 0 : width)](int64_t d) { dgain[d] += float(dy[d]) * unit(d); });
    if (!k.dx) continue;
    const auto gain = [stored = (is_query ? k.query_gain : k.key_gain).as<float>(), offset = k.gain_offset](int64_t d) {
      return stored[d] + offset;
    };
    const float along =
        sum_lanes(width, [=](int64_t d) { return float(dy[d]) * gain(d) * unit(d); }) / static_cast<float>(width);
    for_lanes(width, [=, dx = k.dx.as<T>() + start](int64_t d) {
      dx[d] = T((float(dy[d]) * gain(d) - unit(d) * along) * rstd);
    });
  }
  if (k.dx && k.dx.address != k.dy.address)
    std::copy_n(k.dy.as<T>() + start, k.shape.kv_heads * width, k.dx.as<T>() + start);
}

}  // namespace

void run(const kernels::GroupNorm& k) {
  const int64_t groups = k.shape.outer * k.groups;
  with_real_type(k.shape.type, [&]<class T>(T) {
    for_rows(groups, k.shape.elements() / groups, [&](int64_t group) { normalise_group<T>(k, group); });
  });
}

void run(const kernels::GroupNormBackward& k) {
  const int64_t groups = k.shape.outer * k.groups, channels = k.shape.length;
  float* dgain = k.workspace.memory.as<float>();
  float* dbias = dgain + k.shape.outer * channels;
  with_real_type(k.shape.type, [&]<class T>(T) {
    for_rows(groups, k.shape.elements() / groups,
             [&](int64_t group) { differentiate_group<T>(k, group, dgain, dbias); });
  });
  for (int64_t sample = 0; sample < k.shape.outer; ++sample) {
    if (k.dgain) add_to(channels, dgain + sample * channels, k.dgain.as<float>());
    if (k.dbias) add_to(channels, dbias + sample * channels, k.dbias.as<float>());
  }
}

void run(const kernels::HeadNorm& k) {
  with_real_type(k.shape.type, [&]<class T>(T) {
    for_rows(k.shape.tokens(), k.shape.qkv_width(), [&](int64_t token) { normalise_heads<T>(k, token); });
  });
}

void run(const kernels::HeadNormBackward& k) {
  const int64_t width = k.shape.head_width;
  const ColumnSums sums(k.workspace, k.shape.tokens(), 2 * width, k.shape.qkv_width());
  with_real_type(k.shape.type, [&]<class T>(T) {
    sums.collect([&](int64_t token, float* partial) { differentiate_heads<T>(k, token, partial); });
  });
  if (k.dquery_gain) sums.add_into({0, width}, k.dquery_gain.as<float>());
  if (k.dkey_gain) sums.add_into({width, 2 * width}, k.dkey_gain.as<float>());
}

}  // namespace tessera::cpu
