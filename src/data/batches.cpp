#include "tessera/data/batches.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/random.hpp"
#include "tessera/graph/graph.hpp"

namespace tessera {
namespace {

// The second order is shuffled even where the first is not, or it would be the same.
SampleOrder order_of_step(const SampleOrder& usual, int64_t step) {
  const auto holds_step = [&](Range steps) { return steps.begin <= step && step < steps.end; };
  if (std::ranges::none_of(usual.skip_steps, holds_step)) return usual;
  return {.repeat = usual.repeat,
          .shuffle = true,
          .seed = random_key(usual.seed, "skipped steps"),
          .mixture = usual.mixture,
          .runs = usual.runs};
}

void repeat_in_padding(const DataSource& data, const BatchLayout& layout, int64_t sample, Range rows, Batch& batch) {
  Batch one = data.padding(1);
  const BatchSlot slot{sample, &one, 0};
  data.fill({&slot, 1}, {});
  for (const std::string& name : layout.repeated_in_padding) {
    if (!one.feeds.contains(name)) continue;
    const std::vector<int32_t>& values = one.feed<int32_t>(name);
    for (int64_t row = rows.begin; row < rows.end; ++row)
      std::ranges::copy(values, batch.feed<int32_t>(name).begin() + row * std::ssize(values));
  }
}

std::deque<Batch> read_group(const DataSource& data, const BatchLayout& layout, const SampleOrder& usual, Range indices,
                             const std::stop_token& stop) {
  const int64_t rows = layout.microbatches * layout.microbatch_size;
  const int64_t held = share(layout.batch_size, layout.ranks, layout.rank).size();
  const bool fits =
      layout.sample_group > 0 ? layout.microbatches * layout.grouped_samples() >= layout.batch_size : held <= rows;
  if (!fits) fail("a batch of {} samples does not fit a rank's {} rows of microbatches", layout.batch_size, rows);
  std::deque<Batch> batches;
  std::vector<BatchSlot> slots;
  for (int64_t index = indices.begin; index < indices.end; ++index) {
    // A single pass needs no padding after its end, unless that is asked for.
    if (index > indices.begin && !usual.repeat &&
        usual.offset + index * layout.batch_size >= std::min(data.samples(), usual.end))
      break;
    const SampleOrder order = order_of_step(usual, index + 1);
    std::optional<Batch> of_part = layout.part ? data.padding_of_part(rows, *layout.part) : std::nullopt;
    Batch& batch = batches.emplace_back(of_part ? std::move(*of_part) : data.padding(rows));
    std::vector<int32_t> indices_in_batch(rows), groups(rows, unscored);
    const int64_t first = usual.offset + index * layout.batch_size;
    for (int64_t row = 0; row < rows; ++row) {
      const Range own = layout.samples_of(row / layout.microbatch_size);
      const int64_t place = own.begin + row % layout.microbatch_size;
      const auto sample = place < own.end ? sample_at(first + place, data.samples(), order) : std::nullopt;
      if (!sample) continue;
      slots.push_back({*sample, &batch, row});
      indices_in_batch[row] = static_cast<int32_t>(place);
      groups[row] =
          layout.sample_group > 0 ? static_cast<int32_t>(place % layout.grouped_samples() / layout.sample_group) : 0;
    }
    if (!layout.repeated_in_padding.empty() && held < rows) {
      if (const auto leader = sample_at(first, data.samples(), order))
        repeat_in_padding(data, layout, *leader, {held, rows}, batch);
    }
    batch.feeds[sample_index_feed] = std::move(indices_in_batch);
    batch.feeds[sample_group_feed] = std::move(groups);
    for (const auto& [name, values] : data.computed_feeds) batch.feeds[name] = std::vector<float>(rows);
  }
  for (const auto& [name, values] : data.computed_feeds) {
    for (const auto& [sample, batch, row] : slots) {
      if (sample < std::ssize(values)) batch->feed<float>(name)[row] = values[sample];
    }
  }
  // In the files' order, each file is opened and each chunk decompressed once a group at most.
  std::ranges::sort(slots, {}, &BatchSlot::sample);
  data.fill(slots, stop);
  if (layout.derive) std::ranges::for_each(batches, layout.derive);
  return batches;
}

}  // namespace

Range BatchLayout::samples_of(int64_t microbatch) const {
  const bool grouped = sample_group > 0;
  const Range among =
      grouped ? Range{microbatch * grouped_samples(), std::min((microbatch + 1) * grouped_samples(), batch_size)}
              : share(batch_size, ranks, rank);
  const int64_t first = among.begin + (grouped ? rank : microbatch) * microbatch_size;
  return intersect(among, {first, first + microbatch_size});
}

BatchReader::BatchReader(const DataSource& data, const BatchLayout& layout, SampleOrder order)
    : data_(data),
      layout_(layout),
      order_(std::move(order)),
      largest_group_(std::max(data.samples_read_together() / (layout.microbatches * layout.microbatch_size),
                              ceil_divide(order_.runs.length * order_.runs.in_window, layout.batch_size))) {}

Batch BatchReader::read(int64_t index) {
  if (index != next_index_ || ready_.empty()) {
    ready_ = next_group(index);
    // Groups start small, so that the first step need not wait for thousands.
    group_ = std::min(4 * group_, largest_group_);
    const int64_t following = index + std::ssize(ready_);
    ahead_ = std::async(std::launch::async, read_group, std::cref(data_), layout_, order_,
                        Range{following, following + group_}, stop_.get_token());
  }
  next_index_ = index + 1;
  Batch batch = std::move(ready_.front());
  ready_.pop_front();
  return batch;
}

std::deque<Batch> BatchReader::next_group(int64_t index) {
  if (std::exchange(next_index_, -1) == index) {
    try {
      return ahead_.get();
    } catch (const Error&) {
      // The fault may lie in a later batch. If it lies in this one, it is found again below.
    }
  }
  // Dropping the future of other batches waits for it, and forgets any error in it.
  std::exchange(stop_, {}).request_stop();
  ahead_ = {};
  group_ = 1;
  return read_group(data_, layout_, order_, {index, index + 1}, {});
}

}  // namespace tessera
