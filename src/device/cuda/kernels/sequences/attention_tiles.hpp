#pragma once

#include "../../attention/attention_tiles.hpp"
#include "../../launch/map.hpp"

namespace tessera::cuda {

// Some rows of some of a matrix's columns.
template <class T>
struct Panel {
  T* data;
  int64_t pitch;

  Panel from(int64_t row, int64_t column) const { return {data + row * pitch + column, pitch}; }
};

template <class From, class To>
struct PanelBody {
  Panel<From> from;
  Panel<To> to;
  int64_t columns;
  bool adds;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place place = place_of(index, columns);
    To* target = to.data + place.row * to.pitch + place.column;
    const Floats<N> values = load<N>(from.data + place.row * from.pitch + place.column);
    store(target, adds ? load<N>(target) + values : values);
  }
};

template <class Launcher>
class TiledBackward {
 public:
  TiledBackward(Launcher& launcher, const AttentionTiles& tiles, int64_t sample, int64_t kv_head)
      : launcher_(launcher),
        tiles_(tiles),
        k_(tiles.whole),
        one_(tiles.kernel(true)),
        sample_(sample),
        kv_head_(kv_head) {}

  void run(const AttentionTiles::Run& run_tile) const {
    const int64_t sequence = k_.shape.sequence, width = k_.shape.head_width;
    const Panel<float> sums{tiles_.in_workspace(tiles_.tiling.sums).as<float>(), queries_ + 2 * width};
    const Panel<BFloat16> qkv{one_.qkv.as<BFloat16>(), sums.pitch}, dqkv{one_.dqkv.as<BFloat16>(), sums.pitch};
    launcher_.zero(sums.data, sequence * sums.pitch * size_of(DType::f32));
    for (int64_t query = 0; query < sequence; query += tile_) {
      move(part(k_.qkv, 0).from(query, 0), qkv, tile_, queries_);
      stage_outputs(query);
      for (int64_t key = 0; key < (k_.form.causal ? query + 1 : sequence); key += tile_) {
        for (const int which : {1, 2})
          move(part(k_.qkv, which).from(key, 0), qkv.from(0, column_of(which)), tile_, width);
        run_tile(tiles_.kernel(key == query));
        move(dqkv, sums.from(query, 0), tile_, queries_, true);
        move(dqkv.from(0, queries_), sums.from(key, queries_), tile_, 2 * width, true);
      }
    }
    for (const int which : {0, 1, 2})
      move(sums.from(0, column_of(which)), part(k_.dqkv, which), sequence, which == 0 ? queries_ : width);
  }

 private:
  // `which` counts the queries, the keys and the values.
  int64_t column_of(int which) const { return which == 0 ? 0 : queries_ + (which - 1) * k_.shape.head_width; }
  Panel<BFloat16> part(const Ref& qkv, int which) const {
    const int64_t head = k_.shape.heads + (which - 1) * k_.shape.kv_heads + kv_head_;
    return Panel<BFloat16>{qkv.as<BFloat16>(), k_.shape.qkv_width()}.from(
        sample_ * k_.shape.sequence, which == 0 ? kv_head_ * queries_ : head * k_.shape.head_width);
  }

  void stage_outputs(int64_t query) const {
    for (const auto& [whole, own] : {std::pair(k_.out, one_.out), std::pair(k_.dout, one_.dout)}) {
      const Panel<BFloat16> all{whole.template as<BFloat16>(), k_.shape.out_width()};
      move(all.from(sample_ * k_.shape.sequence + query, kv_head_ * queries_),
           Panel<BFloat16>{own.template as<BFloat16>(), queries_}, tile_, queries_);
    }
    const int64_t first = k_.geometry().statistic(sample_, kv_head_ * one_.shape.heads, query);
    const PanelBody<float, float> statistics{
        {k_.statistics.as<float>() + first, k_.shape.sequence}, {one_.statistics.as<float>(), tile_}, tile_, false};
    map_range<1>(launcher_, statistics, {0, one_.shape.heads * tile_});
  }

  template <class From, class To>
  void move(Panel<From> from, Panel<To> to, int64_t rows, int64_t columns, bool adds = false) const {
    map_range<pack_size<From, To>>(launcher_, PanelBody<From, To>{from, to, columns, adds}, {0, rows * columns});
  }

  Launcher& launcher_;
  const AttentionTiles& tiles_;
  const kernels::AttentionBackward& k_;
  kernels::AttentionBackward one_;
  int64_t sample_, kv_head_;
  int64_t tile_ = one_.shape.sequence, queries_ = one_.shape.out_width();
};

template <class Launcher>
void run_in_tiles(Launcher& launcher, const AttentionTiles& tiles, const AttentionTiles::Run& run_tile) {
  for (int64_t sample = 0; sample < tiles.whole.shape.samples; ++sample) {
    for (int64_t kv_head = 0; kv_head < tiles.whole.shape.kv_heads; ++kv_head)
      TiledBackward(launcher, tiles, sample, kv_head).run(run_tile);
  }
}

}  // namespace tessera::cuda
