#include <numeric>
#include <utility>

#include "../common.hpp"
#include "../shape_checks.hpp"

namespace tessera::ops {
namespace {

class Concat : public RuledOp {
 public:
  Concat(const std::string& rule, int parts, int dimension) : RuledOp(rule), parts_(parts), dimension_(dimension) {}

 private:
  std::string_view type() const override { return "concat"; }
  Cost cost(std::span<const TensorType> /*inputs*/) const override { return {}; }

  void forward(Emitter& at) const override {
    if (parts_ == 1) return at.alias(at.output(0), at.input(0));
    const int64_t count = rows(at);
    Ref joined = at.input(0).ref;
    int64_t joined_bytes = row_bytes(at.input(0));
    for (int part = 1; part < parts_; ++part) {
      const View next = at.input(part);
      const Ref out =
          part + 1 == parts_ ? at.output(0).ref : at.temporary("joined", count * (joined_bytes + row_bytes(next)));
      at.emit(kernels::JoinRows{.rows = count,
                                .left_bytes = joined_bytes,
                                .right_bytes = row_bytes(next),
                                .left = joined,
                                .right = next.ref,
                                .out = out});
      joined = out;
      joined_bytes += row_bytes(next);
    }
  }

  void input_gradient(Emitter& at) const override {
    int64_t offset = 0;
    for (int part = 0; part < parts_; ++part) {
      const int64_t bytes = row_bytes(at.input(part));
      if (at.needs_gradient(part)) {
        const View dy = at.output_gradient(0);
        at.emit(kernels::CropRows{.rows = rows(at),
                                  .in_bytes = row_bytes(dy),
                                  .offset = offset,
                                  .out_bytes = bytes,
                                  .in = dy.ref,
                                  .out = at.input_gradient(part).ref});
      }
      offset += bytes;
    }
  }

  int64_t rows(const Emitter& at) const { return lines_along(at.output(0).type, dimension_).outer; }
  int64_t row_bytes(const View& view) const { return view.type.bytes() / lines_along(view.type, dimension_).outer; }

  int parts_, dimension_;
};

}  // namespace

TensorId concat(Graph& graph, const std::string& name, std::span<const TensorId> parts, int64_t dim) {
  const int dimension = checked_dimension(graph, parts.front(), dim);
  TensorType y = graph.type(parts.front());
  Segments sizes;
  for (const TensorId part : parts) {
    Shape shape = graph.type(part).shape;
    if (shape.size() == y.shape.size()) sizes.push_back(std::exchange(shape[dimension], y.shape[dimension]));
    if (shape == y.shape) continue;
    refuse_shape("takes inputs that differ only along dim = {} (the batch is axis 0), but {} and {}", dim,
                 describe_input(graph, parts.front()), describe_input(graph, part));
  }
  y.shape[dimension] = std::accumulate(sizes.begin(), sizes.end(), int64_t{0}, checked_add);

  // Along the joined dimension, each part is split on its own, if conversions can handle that many.
  const int64_t common = std::accumulate(sizes.begin(), sizes.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
  for (int64_t& size : sizes) size /= common;
  const bool splits = sizes.size() <= std::extent_v<decltype(kernels::Interleaving::segments)>;
  const Factors factors(graph, parts.front());
  const auto holding = [&](const Segments& segments) {
    return factors.with(dimension, splits ? segmented(factors.letter(dimension), segments) : "_").text();
  };
  std::string rule;
  for (size_t part = 0; part < parts.size(); ++part) rule += fmt::format("x{}[{}] ", part + 1, holding({sizes[part]}));
  rule += fmt::format("-> y[{}]", holding(sizes));
  return graph.add_node(name, std::make_shared<Concat>(rule, static_cast<int>(parts.size()), dimension),
                        {parts.begin(), parts.end()}, {y});
}

}  // namespace tessera::ops
