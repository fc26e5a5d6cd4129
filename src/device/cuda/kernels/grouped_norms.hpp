#pragma once

#include "../launch/sums.hpp"
#include "../launch/team.hpp"
#include "tessera/kernels/grouped_norms.hpp"

namespace tessera::cuda {

template <class T>
struct GroupNormBody {
  kernels::GroupNorm k;

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t group) const {
    const int64_t channels = k.shape.length / k.groups, size = channels * k.shape.inner;
    const auto x = [&](int64_t i) { return element<T>(k.x, group * size + i); };
    const float mean = team.sum(size, x) / static_cast<float>(size);
    const float variance =
        team.sum(size, [&](int64_t i) { return (x(i) - mean) * (x(i) - mean); }) / static_cast<float>(size);
    const float rstd = 1 / sqrtf(variance + k.epsilon);
    const int64_t first_channel = group % k.groups * channels;
    team.each(size, [&](int64_t i) {
      const int64_t c = first_channel + place_of(i, k.shape.inner).row;
      k.y.as<T>()[group * size + i] = T((x(i) - mean) * rstd * k.gain.as<float>()[c] + k.bias.as<float>()[c]);
    });
    team.write(k.statistics.as<float>() + 2 * group, mean);
    team.write(k.statistics.as<float>() + 2 * group + 1, rstd);
  }
};

template <class Launcher>
void run(const kernels::GroupNorm& k, Launcher& launcher) {
  const int64_t groups = k.shape.outer * k.groups;
  with_real_type(k.shape.type,
                 [&]<class T>(T) { map_lines(launcher, GroupNormBody<T>{k}, groups, k.shape.elements() / groups); });
}

// Its lines are the channels of each sample. The first pass leaves their terms of dgain and dbias for the second.
template <class T, bool second_pass>
struct GroupNormBackwardBody {
  kernels::GroupNormBackward k;
  float *dgain, *dbias;

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t plane) const {
    const int64_t channels = k.shape.length / k.groups, area = k.shape.inner, group = plane / channels;
    const float mean = k.statistics.as<float>()[2 * group], rstd = k.statistics.as<float>()[2 * group + 1];
    const auto unit = [&](int64_t i) { return (element<T>(k.x, plane * area + i) - mean) * rstd; };
    const auto dy = [&](int64_t i) { return element<T>(k.dy, plane * area + i); };
    if constexpr (!second_pass) {
      team.write(dgain + plane, team.sum(area, [&](int64_t i) { return dy(i) * unit(i); }));
      team.write(dbias + plane, team.sum(area, dy));
    } else {
      const float* gain = k.gain.as<float>() + group % k.groups * channels;
      const auto average = [&](const float* terms) {
        return team.sum(channels, [&](int64_t c) { return terms[group * channels + c] * gain[c]; }) /
               static_cast<float>(channels * area);
      };
      const float along = average(dgain), shift = average(dbias), own = gain[plane - group * channels];
      team.each(area,
                [&](int64_t i) { k.dx.as<T>()[plane * area + i] = T((dy(i) * own - shift - unit(i) * along) * rstd); });
    }
  }
};

template <class Launcher>
void run(const kernels::GroupNormBackward& k, Launcher& launcher) {
  const int64_t channels = k.shape.length, planes = k.shape.outer * channels;
  float* dgain = k.workspace.memory.as<float>();
  float* dbias = dgain + planes;
  with_real_type(k.shape.type, [&]<class T>(T) {
    map_lines(launcher, GroupNormBackwardBody<T, false>{k, dgain, dbias}, planes, k.shape.inner);
    if (k.dx) map_lines(launcher, GroupNormBackwardBody<T, true>{k, dgain, dbias}, planes, k.shape.inner);
  });
  if (k.dgain) add_partial_rows(launcher, dgain, k.shape.outer, channels, {channels, k.dgain.as<float>()});
  if (k.dbias) add_partial_rows(launcher, dbias, k.shape.outer, channels, {channels, k.dbias.as<float>()});
}

// One of the heads of all tokens of a packed qkv.
struct PackedHead {
  int64_t start, statistic;
  const float* gain;  // Null for a value.
  const float* angles = nullptr;

  template <class K>
  TESSERA_DEVICE PackedHead(const K& k, int64_t number) : start(number * k.shape.head_width) {
    const int64_t normalised = k.shape.heads + k.shape.kv_heads;
    const Place head = place_of(number, normalised + k.shape.kv_heads);
    statistic = head.row * normalised + head.column;
    gain = head.column < k.shape.heads ? k.query_gain.template as<float>() : k.key_gain.template as<float>();
    if (head.column >= normalised) gain = nullptr;
    if (k.rotation.table) angles = k.rotation.angles(k.shape, head.row, place_of(head.row, k.shape.sequence).column);
  }

  // Element d of the head that `before` gives, after the rotation if there is one. Both are rounded, as RoPE's are.
  template <class T, class Before>
  TESSERA_DEVICE float turned(int64_t d, int64_t width, float direction, Before before) const {
    const auto rounded = [](float value) { return static_cast<float>(T(value)); };
    if (angles == nullptr) return before(d);
    const int64_t half = width / 2, j = d < half ? d : d - half;
    const float sine = (d < half ? -direction : direction) * angles[half + j];
    return rounded(rounded(before(d)) * angles[j] + rounded(before(d < half ? d + half : j)) * sine);
  }
};

template <template <class> class Body, class K, class Launcher>
void map_heads(Launcher& launcher, const K& k) {
  const int64_t heads = k.shape.tokens() * (k.shape.heads + 2 * k.shape.kv_heads);
  with_real_type(k.shape.type, [&]<class T>(T) { map_lines(launcher, Body<T>{k}, heads, k.shape.head_width); });
}

template <class T>
struct HeadNormBody {
  kernels::HeadNorm k;

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t number) const {
    const PackedHead head(k, number);
    const int64_t width = k.shape.head_width;
    const auto x = [&](int64_t d) { return element<T>(k.x, head.start + d); };
    T* y = k.y.as<T>() + head.start;
    if (head.gain == nullptr) return team.each(width, [&](int64_t d) { y[d] = T(x(d)); });
    const float rstd =
        1 / sqrtf(team.sum(width, [&](int64_t d) { return x(d) * x(d); }) / static_cast<float>(width) + k.epsilon);
    const auto normalised = [&](int64_t d) { return x(d) * rstd * (head.gain[d] + k.gain_offset); };
    team.each(width, [&](int64_t d) { y[d] = T(head.turned<T>(d, width, 1, normalised)); });
    team.write(k.statistics.as<float>() + head.statistic, rstd);
  }
};

template <class Launcher>
void run(const kernels::HeadNorm& k, Launcher& launcher) {
  map_heads<HeadNormBody>(launcher, k);
}

template <class T>
struct HeadNormBackwardBody {
  kernels::HeadNormBackward k;

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t number) const {
    const PackedHead head(k, number);
    const int64_t width = k.shape.head_width;
    const auto given = [&](int64_t d) { return element<T>(k.dy, head.start + d); };
    const auto dy = [&](int64_t d) { return head.turned<T>(d, width, -1, given); };
    T* dx = k.dx.as<T>() + head.start;
    if (head.gain == nullptr) return team.each(width, [&](int64_t d) { dx[d] = T(given(d)); });
    const float rstd = k.statistics.as<float>()[head.statistic];
    const auto unit = [&](int64_t d) { return element<T>(k.x, head.start + d) * rstd; };
    const float along = team.sum(width, [&](int64_t d) { return dy(d) * (head.gain[d] + k.gain_offset) * unit(d); }) /
                        static_cast<float>(width);
    team.each(width, [&](int64_t d) { dx[d] = T((dy(d) * (head.gain[d] + k.gain_offset) - unit(d) * along) * rstd); });
  }
};

// A source for `sum_columns`, whose rows are `count` heads of each token, from head `first` on.
template <class T>
struct HeadGainTerms {
  kernels::HeadNormBackward k;
  int64_t first, count;

  template <int N>
  struct Inputs {
    Pack<T, N> x, dy, partner;
    float rstd, direction;
    const float* cosines;
  };

  template <int N>
  TESSERA_DEVICE Inputs<N> read(int64_t index) const {
    const Place place = place_of(index, k.shape.head_width), row = place_of(place.row, count);
    const int64_t head = first + row.column;
    const int64_t at = row.row * k.shape.qkv_width() + head * k.shape.head_width + place.column;
    Inputs<N> in{.x = fetch<N>(k.x.as<T>() + at),
                 .dy = fetch<N>(k.dy.as<T>() + at),
                 .rstd = k.statistics.as<float>()[row.row * (k.shape.heads + k.shape.kv_heads) + head]};
    if (!k.rotation.table) return in;
    const int64_t half = k.shape.head_width / 2;
    const bool low = place.column < half;
    in.partner = fetch<N>(k.dy.as<T>() + at + (low ? half : -half));
    in.direction = low ? 1 : -1;
    in.cosines = k.rotation.angles(k.shape, row.row, place_of(row.row, k.shape.sequence).column) + place.column -
                 (low ? 0 : half);
    return in;
  }
  template <int N>
  TESSERA_DEVICE Floats<N> terms(const Inputs<N>& in, int64_t /*index*/) const {
    const Floats<N> x = widen(in.x), partner = widen(in.partner);
    Floats<N> dy = widen(in.dy);
    if (k.rotation.table) {
      const float* sines = in.cosines + k.shape.head_width / 2;
      dy = widen(narrowed<T>(
          generate<N>([&](int i) { return dy[i] * in.cosines[i] + partner[i] * in.direction * sines[i]; })));
    }
    return generate<N>([&](int i) { return dy[i] * x[i] * in.rstd; });
  }
};

// The gains come first, since dx may replace dy.
template <class Launcher>
void run(const kernels::HeadNormBackward& k, Launcher& launcher) {
  const auto add_gradient = [&](const Ref& dgain, int64_t first, int64_t count) {
    with_real_type(k.shape.type, [&]<class T>(T) {
      const bool packs = aligned(k.x, k.dy) && (!k.rotation.table || k.shape.head_width % (2 * pack_size<T>) == 0);
      sum_columns<T>(launcher, HeadGainTerms<T>{k, first, count}, packs, k.shape.tokens() * count, k.shape.head_width,
                     dgain, k.workspace);
    });
  };
  if (k.dquery_gain) add_gradient(k.dquery_gain, 0, k.shape.heads);
  if (k.dkey_gain) add_gradient(k.dkey_gain, k.shape.heads, k.shape.kv_heads);
  if (k.dx) map_heads<HeadNormBackwardBody>(launcher, k);
}

}  // namespace tessera::cuda
