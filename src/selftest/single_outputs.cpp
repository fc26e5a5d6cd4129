#include "single_outputs.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "tessera/kernels/scalar.hpp"

namespace tessera::check {
namespace {

using namespace kernels;
using OutputList = std::vector<SingleOutputs>;
using Reals = std::vector<Repeated>;

// A library may sum in any order, and one long sum that is a quarter off still shows.
double tolerance_of_sum(DType output, int64_t terms, DType factors) {
  return std::min(2 * sum_tolerance(output, terms, factors).element, 0.25);
}

OutputList outputs_of(const Matmul& k, const Reals& reals) {
  const auto at = [k, &reals](int64_t index) {
    const int64_t row = index / k.stored_c().pitch, column = index % k.stored_c().pitch;
    TermSum sum;
    if (k.accumulate) sum.add(reals[k.c.slot][index]);
    if (column >= k.n) return sum;
    if (k.bias) sum.add(reals[k.bias.slot][column]);
    const Repeated &a = reals[k.a.slot], &b = reals[k.b.slot];
    const int64_t a_pitch = k.stored_a().pitch, b_pitch = k.stored_b().pitch;
    for (int64_t p = 0; p < k.k; ++p) {
      sum.add(a[k.a_transposed ? p * a_pitch + row : row * a_pitch + p] *
              b[k.b_transposed ? column * b_pitch + p : p * b_pitch + column]);
    }
    return sum;
  };
  return {{k.c, k.k, tolerance_of_sum(k.out_type, k.k, k.in_type), at}};
}

OutputList outputs_of(const BatchedMatmul& k, const Reals& reals) {
  const auto at = [k, &reals](int64_t index) {
    const int64_t member = index / (k.m * k.n), row = index / k.n % k.m, column = index % k.n;
    TermSum sum;
    for (int64_t p = 0; p < k.k; ++p) {
      sum.add(reals[k.a.slot][member * k.a_stride() + (k.a_transposed ? p * k.m + row : row * k.k + p)] *
              reals[k.b.slot][member * k.k * k.n + (k.b_transposed ? column * k.k + p : p * k.n + column)]);
    }
    return sum;
  };
  return {{k.c, k.k, tolerance_of_sum(k.type, k.k, k.type), at}};
}

// Its errors are the product's, times the epilogue's slope.
TermSum epilogue_at(const FusedMatmul& k, const SingleOutputs& product, const Repeated& beside, int64_t index) {
  const auto scaled = [](TermSum sum, double factor) {
    return TermSum{sum.value * factor, sum.squares * factor * factor};
  };
  const auto narrow = [](double value) { return static_cast<float>(value); };
  switch (k.epilogue) {
    case FusedMatmul::Epilogue::gelu: {
      const TermSum sum = product.at(index);
      return {scalar::gelu(narrow(sum.value)), sum.squares};
    }
    case FusedMatmul::Epilogue::swiglu: {
      const int64_t first = index + index / (k.n / 2) * (k.n / 2);
      const TermSum gate = product.at(first), up = product.at(first + k.n / 2);
      return {scalar::swiglu(narrow(gate.value), narrow(up.value)),
              scaled(gate, up.value).squares + scaled(up, gate.value).squares};
    }
    case FusedMatmul::Epilogue::gelu_gradient:
      return scaled(product.at(index), scalar::gelu_derivative(narrow(beside[index])));
    case FusedMatmul::Epilogue::swiglu_gradient: {
      const int64_t row = index / (2 * k.n), column = index % k.n, first = 2 * row * k.n + column;
      const auto slopes = scalar::swiglu_gradient(narrow(beside[first]), narrow(beside[first + k.n]), 1);
      return scaled(product.at(row * k.n + column), index == first ? slopes.gate : slopes.up);
    }
    case FusedMatmul::Epilogue::residual: break;
  }
  TermSum sum = product.at(index);
  sum.add(beside[index]);
  return sum;
}

OutputList outputs_of(const FusedMatmul& k, const Reals& reals) {
  const SingleOutputs product = outputs_of(k.product(), reals).front();
  OutputList list = {{k.c, k.k, product.tolerance,
                      [=, &reals](int64_t index) { return epilogue_at(k, product, reals[k.beside.slot], index); }}};
  if (k.keeps_product()) list.push_back(product);
  return list;
}

OutputList outputs_of(const Fp8Matmul& k, const Reals& reals) {
  const auto at = [k, &reals, a_scales = Repeated{repeated_fp8_scales(k.a.slot)},
                   b_scales = Repeated{repeated_fp8_scales(k.b.slot)}](int64_t index) {
    const int64_t row = index / k.n, column = index % k.n;
    TermSum sum;
    if (k.accumulate) sum.add(reals[k.c.slot][index]);
    if (k.bias) sum.add(reals[k.bias.slot][column]);
    for (int64_t p = 0; p < k.k; ++p) {
      sum.add(reals[k.a.slot][row * k.k + p] * a_scales[k.matrix_a().scale_index(row, p)] *
              reals[k.b.slot][column * k.k + p] * b_scales[k.matrix_b().scale_index(column, p)]);
    }
    return sum;
  };
  return {{k.c, k.k, tolerance_of_sum(k.out_type(), k.k, DType::e4m3), at}};
}

using Place = std::array<int64_t, 3>;

Place place_of(int64_t index, const WindowShape& shape, int64_t (*extent)(const WindowAxis&)) {
  Place place{};
  for (size_t axis = place.size(); axis-- > 0; index /= extent(shape.axes[axis]))
    place.at(axis) = index % extent(shape.axes[axis]);
  return place;
}

int64_t size_along(const WindowAxis& axis) { return axis.size; }
int64_t taps_along(const WindowAxis& axis) { return axis.kernel; }
int64_t outputs_along(const WindowAxis& axis) { return axis.out(); }

// The pixel that this tap of this output's window reads, or -1 in the padding.
int64_t pixel_under(const WindowShape& shape, const Place& output, const Place& tap) {
  int64_t pixel = 0;
  for (size_t axis = 0; axis < tap.size(); ++axis) {
    const WindowAxis& own = shape.axes[axis];
    const int64_t along = output.at(axis) * own.stride - own.padding + tap.at(axis) * own.dilation;
    if (along < 0 || along >= own.size) return -1;
    pixel = pixel * own.size + along;
  }
  return pixel;
}

// The output whose window reads this pixel with this tap, or -1.
int64_t output_over(const WindowShape& shape, const Place& pixel, const Place& tap) {
  int64_t output = 0;
  for (size_t axis = 0; axis < tap.size(); ++axis) {
    const WindowAxis& own = shape.axes[axis];
    const int64_t start = pixel.at(axis) + own.padding - tap.at(axis) * own.dilation;
    if (start < 0 || start % own.stride != 0 || start / own.stride >= own.out()) return -1;
    output = output * own.out() + start / own.stride;
  }
  return output;
}

// The first channel of x in the group of a channel of y.
int64_t first_read_by(const WindowShape& shape, int64_t out_channel) {
  return out_channel / shape.group_out_channels() * shape.group_channels();
}

OutputList outputs_of(const Convolution& k, const Reals& reals) {
  const WindowShape& s = k.shape;
  const auto at = [k, s, &reals](int64_t index) {
    const int64_t plane = index / s.y().inner, sample = plane / s.out_channels, out = plane % s.out_channels;
    const Place output = place_of(index % s.y().inner, s, outputs_along);
    TermSum sum;
    if (k.bias) sum.add(reals[k.bias.slot][out]);
    for (int64_t tap = 0; tap < s.taps(); ++tap) {
      const int64_t pixel = pixel_under(s, output, place_of(tap, s, taps_along));
      for (int64_t in = 0; pixel >= 0 && in < s.group_channels(); ++in) {
        sum.add(reals[k.x.slot][(sample * s.channels + first_read_by(s, out) + in) * s.x().inner + pixel] *
                reals[k.weight.slot][(out * s.group_channels() + in) * s.taps() + tap]);
      }
    }
    if (k.rectified) sum.value = std::max(sum.value, 0.0);
    return sum;
  };
  const int64_t terms = s.group_channels() * s.taps();
  return {{k.y, terms, tolerance_of_sum(s.type, terms, s.type), at}};
}

OutputList outputs_of(const ConvolutionInputGradient& k, const Reals& reals) {
  const WindowShape& s = k.shape;
  const auto at = [k, s, &reals](int64_t index) {
    const int64_t plane = index / s.x().inner, sample = plane / s.channels, in = plane % s.group_channels();
    const int64_t first_reader = plane % s.channels / s.group_channels() * s.group_out_channels();
    const Place pixel = place_of(index % s.x().inner, s, size_along);
    TermSum sum;
    for (int64_t tap = 0; tap < s.taps(); ++tap) {
      const int64_t output = output_over(s, pixel, place_of(tap, s, taps_along));
      for (int64_t out = first_reader; output >= 0 && out < first_reader + s.group_out_channels(); ++out) {
        sum.add(reals[k.dy.slot][(sample * s.out_channels + out) * s.y().inner + output] *
                reals[k.weight.slot][(out * s.group_channels() + in) * s.taps() + tap]);
      }
    }
    return sum;
  };
  const int64_t terms = s.group_out_channels() * s.taps();
  return {{k.dx, terms, tolerance_of_sum(s.type, terms, s.type), at}};
}

OutputList outputs_of(const ConvolutionWeightGradient& k, const Reals& reals) {
  const WindowShape& s = k.shape;
  const auto at = [k, s, &reals](int64_t index) {
    const int64_t pair = index / s.taps(), out = pair / s.group_channels();
    const int64_t in = first_read_by(s, out) + pair % s.group_channels();
    const int64_t area = s.x().inner, out_area = s.y().inner;
    const Place tap = place_of(index % s.taps(), s, taps_along),
                ends = {s.depth().out(), s.rows().out(), s.columns().out()};
    TermSum sum;
    sum.add(reals[k.dweight.slot][index]);
    int64_t output = 0;
    for (Place place{}; place[0] < ends[0]; ++place[0]) {
      for (place[1] = 0; place[1] < ends[1]; ++place[1]) {
        for (place[2] = 0; place[2] < ends[2]; ++place[2], ++output) {
          const int64_t pixel = pixel_under(s, place, tap);
          for (int64_t sample = 0; pixel >= 0 && sample < s.samples; ++sample) {
            sum.add(reals[k.x.slot][(sample * s.channels + in) * area + pixel] *
                    reals[k.dy.slot][(sample * s.out_channels + out) * out_area + output]);
          }
        }
      }
    }
    return sum;
  };
  return {{k.dweight, s.y().lines(), tolerance_of_sum(DType::f32, s.y().lines(), s.type), at}};
}

OutputList outputs_of(const Pooling& k, const Reals& reals) {
  const WindowShape& s = k.shape;
  const auto at = [k, s, &reals](int64_t index) {
    const Place output = place_of(index % s.y().inner, s, outputs_along);
    TermSum mean;
    double largest = -INFINITY;
    for (int64_t tap = 0; tap < s.taps(); ++tap) {
      const int64_t pixel = pixel_under(s, output, place_of(tap, s, taps_along));
      if (pixel < 0) continue;
      const double value = reals[k.x.slot][index / s.y().inner * s.x().inner + pixel];
      largest = std::max(largest, value);
      mean.add(value / static_cast<double>(s.taps()));
    }
    return k.maximum ? TermSum{largest} : mean;
  };
  return {{k.y, s.taps(), tolerance_of_sum(s.type, s.taps(), s.type), at}};
}

// That of a maximum needs the true result of the forward pass, which no repeated block can be.
OutputList outputs_of(const PoolingBackward& k, const Reals& reals) {
  if (k.maximum || k.rectified) return {};
  const WindowShape& s = k.shape;
  const auto at = [k, s, &reals](int64_t index) {
    const Place pixel = place_of(index % s.x().inner, s, size_along);
    TermSum sum;
    for (int64_t tap = 0; tap < s.taps(); ++tap) {
      const int64_t output = output_over(s, pixel, place_of(tap, s, taps_along));
      if (output >= 0)
        sum.add(reals[k.dy.slot][index / s.x().inner * s.y().inner + output] / static_cast<double>(s.taps()));
    }
    return sum;
  };
  return {{k.dx, s.taps(), tolerance_of_sum(s.type, s.taps(), s.type), at}};
}

// Where the rows of one sample's head are.
class HeadRows {
 public:
  HeadRows(const AttentionBackward& k, const Reals& reals, int64_t sample, int64_t head)
      : k_(k), at_(k.geometry()), reals_(reals), sample_(sample), head_(head) {}

  Range keys_seen(int64_t query) const { return at_.keys_seen(sample_, query); }
  double query(int64_t row, int64_t j) const {
    return reals_[k_.qkv.slot][(sample_ * k_.shape.sequence + row) * at_.query_pitch() + head_ * width() + j];
  }
  double key(int64_t row, int64_t j) const { return of_kv(at_.key_head(kv_head()), row, j); }
  double value(int64_t row, int64_t j) const { return of_kv(at_.value_head(kv_head()), row, j); }
  double dout(int64_t row, int64_t j) const { return of_output(k_.dout, row, j); }

  double score(int64_t row, int64_t other) const {
    double sum = 0;
    for (int64_t j = 0; j < width(); ++j) sum += query(row, j) * key(other, j);
    return sum * at_.scale();
  }
  // By the given statistics, which need not be those of the scores.
  double weight(int64_t row, int64_t other) const {
    return std::exp(score(row, other) - reals_[k_.statistics.slot][at_.statistic(sample_, head_, row)]);
  }
  double dscore(int64_t row, int64_t other) const {
    double sum = 0;
    for (int64_t j = 0; j < width(); ++j) sum += dout(row, j) * (value(other, j) - of_output(k_.out, row, j));
    return weight(row, other) * sum * at_.scale();
  }

 private:
  int64_t width() const { return k_.shape.head_width; }
  int64_t kv_head() const { return head_ / (k_.shape.heads / k_.shape.kv_heads); }
  double of_kv(int64_t head, int64_t row, int64_t j) const {
    return reals_[k_.keys_and_values().slot][(sample_ * at_.keys() + row) * at_.kv_pitch() + head * width() + j];
  }
  double of_output(const Ref& operand, int64_t row, int64_t j) const {
    return reals_[operand.slot][((sample_ * k_.shape.sequence + row) * k_.shape.heads + head_) * width() + j];
  }

  const AttentionBackward& k_;
  AttentionGeometry at_;
  const Reals& reals_;
  int64_t sample_, head_;
};

// Weights are rounded to the operands' type on their way through the tensor cores.
double tolerance_of_attention(DType type) { return is_bf16(type) ? 8 * bf16_rounding : 1e-3; }

OutputList outputs_of(const Attention& k, const Reals& reals) {
  const AttentionShape& s = k.shape;
  const AttentionBackward operands{.shape = s, .qkv = k.qkv, .form = k.form};
  // Returns the log-sum-exp, and the output's element `j`.
  const auto attend = [operands, &reals](int64_t sample, int64_t head, int64_t row, int64_t j) {
    const HeadRows rows(operands, reals, sample, head);
    const Range seen = rows.keys_seen(row);
    double total = 0;
    TermSum sum;
    for (int64_t other = seen.begin; other < seen.end; ++other) {
      const double weight = std::exp(rows.score(row, other));
      total += weight;
      sum.add(weight * rows.value(other, j));
    }
    return std::pair(TermSum{std::log(total), 1}, TermSum{sum.value / total, sum.squares / (total * total)});
  };
  const auto output = [=](int64_t index) {
    const int64_t token = index / s.out_width(), column = index % s.out_width();
    return attend(token / s.sequence, column / s.head_width, token % s.sequence, column % s.head_width).second;
  };
  const auto statistic = [=, packed = static_cast<bool>(k.form.positions)](int64_t index) {
    const int64_t sample = index / (s.heads * s.sequence), rest = index % (s.heads * s.sequence);
    return attend(sample, packed ? rest % s.heads : rest / s.sequence, packed ? rest / s.heads : rest % s.sequence, 0)
        .first;
  };
  const int64_t terms = k.geometry().keys() * s.head_width;
  return {{k.out, terms, tolerance_of_attention(s.type), output},
          {k.statistics, terms, tolerance_of_attention(s.type) / 8, statistic}};
}

// `column` counts through the keys and then the values.
TermSum key_gradient(const AttentionBackward& k, const Reals& reals, int64_t token, int64_t column) {
  const AttentionShape& s = k.shape;
  const int64_t keys = k.geometry().keys(), other = token % keys, group = s.heads / s.kv_heads;
  const int64_t kv_head = column / s.head_width % s.kv_heads, j = column % s.head_width;
  TermSum sum;
  for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    const HeadRows rows(k, reals, token / keys, head);
    for (int64_t row = 0; row < s.sequence; ++row) {
      if (const Range seen = rows.keys_seen(row); other < seen.begin || other >= seen.end) continue;
      sum.add(column < s.kv_heads * s.head_width ? rows.dscore(row, other) * rows.query(row, j)
                                                 : rows.weight(row, other) * rows.dout(row, j));
    }
  }
  return sum;
}

OutputList outputs_of(const AttentionBackward& k, const Reals& reals) {
  const AttentionShape& s = k.shape;
  const AttentionGeometry at = k.geometry();
  const auto joined = [k, s, at, &reals](int64_t index) {
    const int64_t token = index / at.query_pitch(), column = index % at.query_pitch(), row = token % s.sequence;
    if (column >= s.out_width()) return key_gradient(k, reals, token, column - s.out_width());
    const HeadRows rows(k, reals, token / s.sequence, column / s.head_width);
    const Range seen = rows.keys_seen(row);
    TermSum sum;
    for (int64_t other = seen.begin; other < seen.end; ++other)
      sum.add(rows.dscore(row, other) * rows.key(other, column % s.head_width));
    return sum;
  };
  const auto separate = [k, at, &reals](int64_t index) {
    return key_gradient(k, reals, index / at.kv_pitch(), index % at.kv_pitch());
  };
  const int64_t terms = 3 * at.keys() * s.head_width;
  OutputList list = {{k.dqkv, terms, tolerance_of_attention(s.type), joined}};
  if (k.dkv) list.push_back({k.dkv, terms * s.heads / s.kv_heads, tolerance_of_attention(s.type), separate});
  return list;
}

}  // namespace

std::vector<SingleOutputs> single_outputs(const Kernel& kernel, const std::vector<Repeated>& reals) {
  return std::visit(
      [&](const auto& k) -> OutputList {
        if constexpr (requires { outputs_of(k, reals); }) return outputs_of(k, reals);
        return {};
      },
      kernel);
}

}  // namespace tessera::check
