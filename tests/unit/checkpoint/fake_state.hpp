#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <random>
#include <vector>

#include "temporary_folder.hpp"
#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/checkpoint/checkpoint_index.hpp"
#include "tessera/storage/files.hpp"

namespace tessera::test {

// Rank 0's temporary folder, for all ranks.
class SharedDirectory {
 public:
  SharedDirectory() { Job::world().broadcast(path_); }
  ~SharedDirectory() { Job::world().barrier(); }

  std::filesystem::path path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path() / name; }

 private:
  TemporaryFolder own_;
  std::string path_ = own_.path("");
};

inline const std::vector<std::string> adamw_slots{weights_slot, "first_moment", "second_moment"};

// Deals each tensor out as a mesh might, by a seed. Its rows are cut into one or three segments, and each segment's
// columns into slices. A slice's elements are then cut at random places among some ranks, and a rank that is left over
// holds a copy of another's part, or nothing. It starts as -1 everywhere, and fails on a wrong access.
class FakeState : public StateShards {
 public:
  explicit FakeState(std::vector<StoredTensor> tensors, std::vector<std::string> slots = adamw_slots, unsigned seed = 1)
      : tensors_(std::move(tensors)), slots_(std::move(slots)) {
    std::mt19937 random(seed);
    for (size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      parts.push_back(deal(tensors_[tensor].shape, random));
      for (const std::string& slot : slots_) values_[{tensor, slot}].assign(mine(tensor).size(), -1);
    }
  }

  static float pattern(size_t tensor, const std::string& slot, int64_t position) {
    return static_cast<float>(position * 64 + static_cast<int64_t>(tensor) * 3 +
                              (std::ranges::find(adamw_slots, slot) - adamw_slots.begin())) +
           0.5F;
  }

  FakeState& fill() {
    for (auto& [key, values] : values_) {
      std::ranges::transform(mine(key.first), values.begin(),
                             [&, at = key](int64_t position) { return pattern(at.first, at.second, position); });
    }
    return *this;
  }
  bool is_filled() const { return values_ == FakeState(*this).fill().values_; }
  const std::vector<float>& values(size_t tensor, const std::string& slot = weights_slot) const {
    return values_.at({tensor, slot});
  }

  const std::vector<StoredTensor>& tensors() const override { return tensors_; }
  std::vector<std::string> slots() const override { return slots_; }
  bool has(size_t /*tensor*/, const std::string& /*slot*/) const override { return true; }
  bool repeats(size_t tensor, int rank) const override { return parts.at(tensor).at(rank).repeats; }
  std::vector<Range> held(size_t tensor, Range within, int rank) const override {
    std::vector<Range> runs;
    for (const int64_t position : among(parts.at(tensor).at(rank).positions, within)) {
      if (runs.empty() || runs.back().end != position) runs.push_back({position, position});
      ++runs.back().end;
    }
    return runs;
  }

  void read(size_t tensor, const std::string& slot, Range within, std::span<float> part) const override {
    if (repeats(tensor, Job::world().rank())) fail("a copy was read");
    std::copy_n(values(tensor, slot).begin() + locate(tensor, within, part.size()), part.size(), part.begin());
  }
  void write(size_t tensor, const std::string& slot, Range within, std::span<const float> part) override {
    std::ranges::copy(part, values_.at({tensor, slot}).begin() + locate(tensor, within, part.size()));
  }

  struct Part {
    std::vector<int64_t> positions;
    bool repeats = false;
  };
  std::vector<std::vector<Part>> parts;  // By tensor and rank.
  bool broken = false;

 private:
  static std::vector<Part> deal(const Shape& shape, std::mt19937& random) {
    const size_t ranks = Job::world().size();
    const size_t slices = 1 + random() % std::min<size_t>(ranks, 3);
    const size_t cuts = 1 + random() % (ranks / slices);
    const int64_t segment = shape.back() % 3 == 0 ? shape.back() / 3 : shape.back();
    std::vector<std::vector<int64_t>> sliced(slices);
    const int64_t count = element_count(shape);
    for (int64_t position = 0; position < count; ++position) {
      sliced[position % segment * slices / segment].push_back(position);
    }
    std::vector<Part> dealt;
    for (std::span<const int64_t> left : sliced) {
      for (size_t cut = 1; cut <= cuts; ++cut) {
        const auto taken = left.first(cut == cuts ? left.size() : random() % (left.size() + 1));
        dealt.push_back({{taken.begin(), taken.end()}});
        left = left.subspan(taken.size());
      }
    }
    while (dealt.size() < ranks) {
      dealt.push_back(random() % 2 == 0 ? Part{} : Part{dealt[random() % (slices * cuts)].positions, true});
    }
    std::shuffle(dealt.begin(), dealt.end(), random);
    return dealt;
  }

  static std::span<const int64_t> among(const std::vector<int64_t>& positions, Range within) {
    return {std::ranges::lower_bound(positions, within.begin), std::ranges::lower_bound(positions, within.end)};
  }

  const std::vector<int64_t>& mine(size_t tensor) const { return parts.at(tensor).at(Job::world().rank()).positions; }

  int64_t locate(size_t tensor, Range within, size_t count) const {
    if (broken) fail("the device is lost");
    const auto part = among(mine(tensor), within);
    if (part.size() != count) fail("this rank holds {} of those elements, not {}", part.size(), count);
    return part.data() - mine(tensor).data();
  }

  std::vector<StoredTensor> tensors_;
  std::vector<std::string> slots_;
  std::map<std::pair<size_t, std::string>, std::vector<float>> values_;
};

inline CheckpointHeader sample_header(int64_t step) {
  return {.step = step,
          .deck = {{"model.family", "llama"},
                   {"model.layers", "1"},
                   {"model.width", "8"},
                   {"model.heads", "2"},
                   {"model.vocab_size", "11"},
                   {"model.context_length", "5"},
                   {"data.train", "a \"b\" = \\c\n\xff"},
                   {"data.validation", ""}},
          .decay_end = 1234567890123,
          .data_fingerprint = "0123abcd",
          .plan = R"({"mesh": {}})",
          .provenance = "",
          .model_files = {{"tokenizer.model", std::string("\0\1\xfe", 3) + std::string(300, 'x')}},
          .best = BestStep{12, 0.1 + 0.2, "fedc-5"},
          .branched_from = "/runs/a b",
          .normalization = "inputs 0.5 2"};
}

inline void flip_bits(const std::filesystem::path& path, int64_t offset, unsigned mask) {
  File file(path, File::Mode::update);
  std::byte value{};
  file.read(offset, {&value, 1});
  value ^= static_cast<std::byte>(mask);
  file.write(offset, {&value, 1});
}

// In the last tensor, so that a reader has done most of its work by then.
inline void damage_weights(const std::filesystem::path& checkpoint) {
  int64_t offset = 0;
  for (const StoredArray& array : read_checkpoint_index(checkpoint).arrays) {
    if (array.path.starts_with("/parameters/")) offset = array.offset;
  }
  flip_bits(checkpoint, offset, 1);
}

inline std::vector<std::string> names_in(const std::filesystem::path& directory) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(directory)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

}  // namespace tessera::test
