#include <algorithm>
#include <cmath>

#include "run.hpp"

namespace tessera::reference {
namespace {

struct ValueAndSlope {
  double value, slope;
};

ValueAndSlope formula_at(const kernels::Formula& formula, double x) {
  using Kind = kernels::Formula::Kind;
  const double p = formula.p, q = formula.q;
  switch (formula.kind) {
    case Kind::affine: return {p * x + q, p};
    case Kind::power: return {std::pow(x, p), p == 0 ? 0 : p * std::pow(x, p - 1)};
    case Kind::clamp: return {std::clamp(x, p, q), std::clamp(x, p, q) == x ? 1.0 : 0.0};
    case Kind::elu: return x > 0 ? ValueAndSlope{x, 1} : ValueAndSlope{p * std::expm1(x), p * std::exp(x)};
    case Kind::softplus:
      if (p * x > 20) return {x, 1};
      return {std::log1p(std::exp(p * x)) / p, 1 / (1 + std::exp(-p * x))};
    case Kind::exp: return {std::exp(x), std::exp(x)};
    case Kind::log: return {std::log(x), 1 / x};
    case Kind::abs: return {std::abs(x), x == 0 ? 0 : std::copysign(1, x)};
    case Kind::sin: return {std::sin(x), std::cos(x)};
    case Kind::cos: break;
  }
  return {std::cos(x), -std::sin(x)};
}

}  // namespace

void run(const kernels::Pointwise& k) {
  const HostArray x(k.x, k.type), dy(k.dy, k.type), out(k.out, k.type);
  for (int64_t i = 0; i < k.count; ++i) {
    const auto [value, slope] = formula_at(k.formula, x[i]);
    out.set(i, k.is_padding(i) ? 0 : k.dy ? dy[i] * slope : value);
  }
}

}  // namespace tessera::reference
