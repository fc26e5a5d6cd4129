#include "../checks.hpp"

namespace tessera::check {

using namespace kernels;

Kernels max_poolings(const WindowShape& shape, Fusion fusion) {
  return each_with_operands(Pooling{.shape = shape, .maximum = true},
                            PoolingBackward{.shape = shape, .maximum = true, .rectified = fusion == Fusion::fused});
}

Kernels mean_poolings(const WindowShape& shape) {
  return each_with_operands(Pooling{.shape = shape}, PoolingBackward{.shape = shape, .x = omitted, .y = omitted});
}

Kernels upsamplings(int64_t rows, int64_t columns, int64_t scale, DType type) {
  return each_with_operands(Upsample{.rows = rows, .columns = columns, .scale = scale, .type = type},
                            Upsample{.rows = rows, .columns = columns, .scale = scale, .backward = true, .type = type});
}

namespace {

void add_poolings(Cases& cases, DType type) {
  for (const WindowShape& shape : {square(1, 1, 1, {1, 1, 1, 0}, type),
                                   square(2, 3, 3, {2, 2, 2, 0}, type),
                                   square(2, 3, 3, {7, 2, 2, 0}, type),
                                   square(3, 5, 5, {14, 2, 2, 0}, type),
                                   square(1, 2, 2, {28, 2, 2, 0}, type),
                                   {2, 17, 17, {{5, 2, 2, 0}, {75, 2, 2, 0}}, type},
                                   square(2, 18, 18, {9, 3, 2, 1}, type),
                                   square(3, 2, 2, {5, 5, 5, 0}, type),
                                   square(1, 4, 4, {11, 2, 4, 0}, type),
                                   {2, 3, 3, {{5, 2, 1, 1}, {13, 4, 3, 0}}, type},
                                   square(11, 1, 1, {50, 3, 1, 0}, type),
                                   {3, 5, 5, {{37, 5, 3, 2}}, type},
                                   {2, 3, 3, {{5, 2, 2, 0}, {4, 2, 2, 0}, {7, 2, 2, 0}}, type},
                                   {2, 17, 17, {{5, 3, 2, 1}, {4, 2, 1, 0}, {7, 4, 3, 2}}, type}}) {
    add(cases, mean_poolings(shape));
    add(cases, max_poolings(shape, Fusion::plain));
    add(cases, max_poolings(shape, Fusion::fused).back());
  }
  add_unaligned(cases, max_poolings(square(1, 8, 8, {8, 2, 2, 0}, type), Fusion::fused));
}

void add_upsamplings(Cases& cases, DType type) {
  for (const int64_t scale : {1, 2, 3}) {
    for (const int64_t columns : {1, 7, 131}) add(cases, upsamplings(33, columns, scale, type));
  }
}

void pool(const PoolingBackward& k) {
  if (!k.maximum) return;
  round_to_halves(k.x, k.shape.x());
  if (k.rectified) {
    run_reference(Activate{.function = ActivationFunction::relu,
                           .count = k.shape.x().elements(),
                           .type = k.shape.type,
                           .x = k.x,
                           .y = k.x});
  }
  run_reference(Pooling{.shape = k.shape, .maximum = true, .x = k.x, .y = k.y});
}

}  // namespace

Checks<Pooling> checks(const Pooling&) { return {.add_cases = in_each_type<add_poolings>}; }

Checks<PoolingBackward> checks(const PoolingBackward&) {
  return {.add_cases = in_each_type<add_poolings>, .fill_saved = pool};
}

Checks<Upsample> checks(const Upsample&) { return {.add_cases = in_each_type<add_upsamplings>}; }

}  // namespace tessera::check
