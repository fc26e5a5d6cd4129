#pragma once

#include "parts.hpp"

namespace tessera::ops {

// What each context rank needs of its neighbours along one dimension.
struct HaloSizes {
  size_t dimension = 0;
  int64_t before = 0, after = 0;
  bool periodic = false;

  bool empty() const { return before + after == 0; }
};

// For a window over `image` that gives `windows` results along x's context dimension. Nothing unless each rank's
// results start where its own pixels do, and reach no further than its neighbours'.
std::optional<HaloSizes> halos_of_window(const Graph& graph, TensorId x, const Shape& image, const Shape& windows,
                                         const Window& window);

// Those of a window's input or result, of this type: only context ranks split a window's axes.
inline Factors window_factors(const Graph& graph, TensorId x, const TensorType& type,
                              const std::optional<HaloSizes>& halos) {
  const Factors whole = Factors(graph, x).whole_from(2);
  return halos ? whole.with(halos->dimension, in_parts(graph, type.shape[halos->dimension])) : whole;
}

// Each rank's pixels between its halos, padded at the domain's ends, and then the next rank's.
TensorId pad_each_part(Graph& graph, const std::string& name, TensorId x, const HaloSizes& halos, PaddingMode mode);

// The two ends of each line of a tensor, apart from it.
struct Ends {
  Ref first, last;
};

// Ends of lines of one type, whose length each call gives.
class LineEnds {
 public:
  LineEnds(Emitter& at, const TensorType& type, size_t dimension, int64_t first, int64_t last)
      : at_(at), lines_(lines_along(type, static_cast<int>(dimension))), first_(first), last_(last) {}

  // At the ends of the domain, what is moved becomes `fill`.
  LineEnds within(const Split& domain, float fill) const;

  Ends take(Ref lines, int64_t length, Ref middle = {}) const;
  // New lines. Without a middle, they have zeros there.
  Ref surround(const Ends& ends, int64_t between, Ref middle = {}) const;
  void add(const Ends& ends, Ref lines, int64_t length) const;
  Ref buffer(const char* name, int64_t length) const {
    return at_.temporary(name, elements(length) * size_of(lines_.type));
  }
  int64_t elements(int64_t length) const { return lines_.lines() * length; }

 private:
  void move(kernels::Borders::Move kind, Ref lines, int64_t length, const Ends& ends, Ref middle) const;

  Emitter& at_;
  kernels::LineShape lines_;
  int64_t first_, last_;
  Split domain_;
  float fill_ = 0;
};

// One rank's exchanges for tensors like `shard`. Each is a cyclic shift, of which the domain's ends ignore their share.
class Halos {
 public:
  Halos(Emitter& at, const View& shard, const HaloSizes& sizes, float fill = 0);

  Ends fetch(Ref x) const;
  Ref surround(const Ends& halos, int64_t between, Ref middle = {}) const;
  Ref extend(Ref x) const { return sizes_.empty() ? x : surround(fetch(x), length_, x); }

  // The way back for gradients. It gives those that the neighbours have for this rank's own ends.
  Ends send_back(Ref extended, int64_t between, Ref middle = {}) const;
  void add(const Ends& returned, Ref x) const { own_.add(returned, x, length_); }

  int64_t extended_length() const { return sizes_.before + length_ + sizes_.after; }
  Ref buffer(const char* name, int64_t length) const { return own_.buffer(name, length); }

 private:
  LineEnds halos(float fill) const { return sizes_.periodic ? halos_ : halos_.within(among_, fill); }
  // Each goes to the neighbour on its side.
  Ends exchange(const Ends& ends, int64_t first, int64_t last) const;

  Emitter& at_;
  HaloSizes sizes_;
  Split among_;
  DType type_;
  int64_t length_;
  float fill_;
  LineEnds own_, halos_;
};

}  // namespace tessera::ops
