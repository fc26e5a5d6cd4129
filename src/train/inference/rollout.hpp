#pragma once

#include "tessera/setup/run_data.hpp"

namespace tessera {

// Samples whose inputs move on by a frame, which is the network's output, with each call of `advance`.
class Rollout : public DataSource {
 public:
  // Refuses a network whose outputs are not the next frame of its inputs. `data` marks its missing inputs.
  // `part` is what this rank computes.
  Rollout(const RunData& data, const DataSettings& settings, const Shape& input_shape, const Shape& output_shape,
          const SamplePart& part);

  // Goes back to the stored inputs, for these samples.
  void start(Range samples);
  // Keeps what this rank needs of any rank's outputs for them. They become inputs with the next `advance`.
  void take(const Outputs& outputs);
  void advance();

  int64_t samples() const override { return stored_.samples(); }
  std::string fingerprint() const override { return stored_.fingerprint(); }
  std::vector<DataFile> files() const override { return stored_.files(); }
  uint64_t hash(Range items) const override { return stored_.hash(items); }
  std::string summary() const override { return stored_.summary(); }
  Batch padding(int64_t rows) const override { return stored_.padding(rows); }
  std::optional<Batch> padding_of_part(int64_t rows, const SamplePart& part) const override {
    return part_.parts > 1 ? stored_.padding_of_part(rows, part) : std::nullopt;
  }
  void fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const override;

 private:
  void move_on(int64_t sample, std::span<float> inputs, std::span<const int32_t> missing,
               std::span<const int32_t> masked) const;

  const DataSource& stored_;
  const Normalization& statistics_;
  SamplePart part_;  // What this rank reads.
  int64_t history_, channels_, pixels_;
  std::vector<int64_t> output_of_;  // For each channel of an input frame.
  Range samples_;
  std::vector<std::vector<float>> outputs_;  // The latest `history_`, oldest first.
  std::vector<float> next_;
};

}  // namespace tessera
