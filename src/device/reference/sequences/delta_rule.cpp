// The recurrence itself, a token at a time.
#include <cmath>
#include <vector>

#include "../run.hpp"

namespace tessera::reference {
namespace {

using kernels::DeltaShape;
using Vector = std::vector<double>;

double inner(const Vector& a, const Vector& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

Vector part_of(const Ref& tensor, DType type, int64_t first, int64_t count) {
  const HostArray all(tensor, type);
  Vector values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = all[first + i];
  return values;
}

// Z^T x, and Z y.
Vector from_keys(const Vector& z, const Vector& x) {
  Vector y(z.size() / x.size());
  for (size_t row = 0; row < x.size(); ++row) {
    for (size_t column = 0; column < y.size(); ++column) y[column] += z[row * y.size() + column] * x[row];
  }
  return y;
}
Vector from_values(const Vector& z, const Vector& y) {
  Vector x(z.size() / y.size());
  for (size_t row = 0; row < x.size(); ++row) {
    for (size_t column = 0; column < y.size(); ++column) x[row] += z[row * y.size() + column] * y[column];
  }
  return x;
}

void add_outer(Vector& z, double factor, const Vector& x, const Vector& y) {
  for (size_t row = 0; row < x.size(); ++row) {
    for (size_t column = 0; column < y.size(); ++column) z[row * y.size() + column] += factor * x[row] * y[column];
  }
}

// A vector that is scaled to a length.
struct Scaled {
  Vector x;
  double length, factor;

  Scaled(Vector given, double wanted)
      : x(std::move(given)), length(wanted), factor(length / std::sqrt(inner(x, x) + DeltaShape::epsilon)) {
    for (double& value : x) value *= factor;
  }
  void add_gradient(const Vector& dscaled, std::span<double> sums) const {
    const double along = inner(dscaled, x) / (length * length);
    for (size_t d = 0; d < x.size(); ++d) sums[d] += factor * (dscaled[d] - along * x[d]);
  }
};

// One token of one head.
struct Step {
  Scaled q, k;
  Vector v;
  double beta = 0, a = 0, rate = 0, g = 0, decay = 0;
  Vector decayed, error;  // The state after its decay, and v - Z^T k.

  Step(const kernels::DeltaInputs& in, int64_t token, int64_t head)
      : q(part_of(in.qkv, in.shape.type, in.shape.query(token, head), in.shape.key_width),
          1 / std::sqrt(static_cast<double>(in.shape.key_width))),
        k(part_of(in.qkv, in.shape.type, in.shape.key(token, head), in.shape.key_width), 1),
        v(part_of(in.qkv, in.shape.type, in.shape.value(token, head), in.shape.value_width)) {
    const HostArray gates(in.gates, in.shape.type);
    beta = activated(kernels::ActivationFunction::sigmoid, gates[2 * token * in.shape.heads() + head]);
    a = gates[(2 * token + 1) * in.shape.heads() + head] + in.step_bias.as<float>()[head];
    rate = -std::exp(static_cast<double>(in.log_rate.as<float>()[head]));
    g = rate * (std::max(a, 0.0) + std::log1p(std::exp(-std::abs(a))));
    decay = in.starts_document(token) ? 0 : std::exp(g);
  }

  void advance(Vector& z) {
    for (double& value : z) value *= decay;
    decayed = z;
    error = from_keys(z, k.x);
    for (size_t d = 0; d < v.size(); ++d) error[d] = v[d] - error[d];
    add_outer(z, beta, k.x, error);
  }
};

// Takes `dz` back over one step. `dqk` has the sums for the token's query, and then its key.
void differentiate(const kernels::DeltaRuleBackward& k, const Step& step, int64_t token, int64_t head, Vector& dz,
                   std::span<double> dqk) {
  const DeltaShape& shape = k.in.shape;
  const Vector dout =
      part_of(k.dout, DType::f32, (token * shape.heads() + head) * shape.value_width, shape.value_width);
  Vector z = step.decayed;
  add_outer(z, step.beta, step.k.x, step.error);
  step.q.add_gradient(from_values(z, dout), dqk);
  add_outer(dz, 1, step.q.x, dout);

  Vector dv = from_keys(dz, step.k.x), dk = from_values(dz, step.error);
  const double dbeta = inner(dv, step.error);
  for (double& value : dv) value *= step.beta;
  const Vector through_error = from_values(step.decayed, dv);
  for (size_t d = 0; d < dk.size(); ++d) dk[d] = step.beta * dk[d] - through_error[d];
  step.k.add_gradient(dk, dqk.subspan(shape.key_width));
  add_outer(dz, -1, step.k.x, dv);
  const double dg = inner(dz, step.decayed);
  for (double& value : dz) value *= step.decay;

  const HostArray dqkv(k.dqkv, shape.type), dgates(k.dgates, shape.type);
  for (int64_t d = 0; d < shape.value_width; ++d) dqkv.set(shape.value(token, head) + d, dv[d]);
  const double da = dg * step.rate * activated(kernels::ActivationFunction::sigmoid, step.a);
  dgates.set(2 * token * shape.heads() + head, dbeta * step.beta * (1 - step.beta));
  dgates.set((2 * token + 1) * shape.heads() + head, da);
  HostArray(k.bias_terms, DType::f32).set(token * shape.heads() + head, da);
  HostArray(k.rate_terms, DType::f32).set(token * shape.heads() + head, dg * step.g);
}

void differentiate_head(const kernels::DeltaRuleBackward& k, int64_t sample, int64_t head, std::span<double> dqk) {
  const DeltaShape& shape = k.in.shape;
  Vector dz(shape.state_size());
  for (int64_t chunk = shape.chunks() - 1; chunk >= 0; --chunk) {
    Vector z = part_of(k.states, DType::f32, shape.state(sample, chunk, head), shape.state_size());
    const int64_t first = chunk * DeltaShape::chunk, end = std::min(first + DeltaShape::chunk, shape.sequence);
    std::vector<Step> steps;
    for (int64_t t = first; t < end; ++t) steps.emplace_back(k.in, sample * shape.sequence + t, head).advance(z);
    for (int64_t t = end - 1; t >= first; --t)
      differentiate(k, steps[t - first], sample * shape.sequence + t, head, dz, dqk.subspan(2 * t * shape.key_width));
  }
}

}  // namespace

void run(const kernels::DeltaRule& k) {
  const DeltaShape& shape = k.in.shape;
  const HostArray out(k.out, DType::f32), states(k.states, DType::f32);
#pragma omp parallel for
  for (int64_t lane = 0; lane < shape.samples * shape.heads(); ++lane) {
    const int64_t sample = lane / shape.heads(), head = lane % shape.heads();
    Vector z(shape.state_size());
    for (int64_t t = 0; t < shape.sequence; ++t) {
      for (int64_t i = 0; k.states && t % DeltaShape::chunk == 0 && i < shape.state_size(); ++i)
        states.set(shape.state(sample, t / DeltaShape::chunk, head) + i, z[i]);
      const int64_t token = sample * shape.sequence + t;
      Step step(k.in, token, head);
      step.advance(z);
      const Vector result = from_keys(z, step.q.x);
      for (int64_t d = 0; d < shape.value_width; ++d)
        out.set((token * shape.heads() + head) * shape.value_width + d, result[d]);
    }
  }
}

void run(const kernels::DeltaRuleBackward& k) {
  const DeltaShape& shape = k.in.shape;
  const HostArray dqkv(k.dqkv, shape.type);
#pragma omp parallel for
  for (int64_t lane = 0; lane < shape.samples * shape.key_heads; ++lane) {
    const int64_t sample = lane / shape.key_heads, first_head = lane % shape.key_heads * shape.group;
    Vector dqk(2 * shape.sequence * shape.key_width);
    for (int64_t head = first_head; head < first_head + shape.group; ++head) differentiate_head(k, sample, head, dqk);
    for (int64_t t = 0; t < shape.sequence; ++t) {
      const int64_t token = sample * shape.sequence + t;
      for (int64_t d = 0; d < shape.key_width; ++d) {
        dqkv.set(shape.query(token, first_head) + d, dqk[2 * t * shape.key_width + d]);
        dqkv.set(shape.key(token, first_head) + d, dqk[(2 * t + 1) * shape.key_width + d]);
      }
    }
  }
}

}  // namespace tessera::reference
