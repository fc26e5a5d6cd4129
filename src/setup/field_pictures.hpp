#pragma once

#include <vector>

#include "channel_values.hpp"
#include "tessera/comm/job.hpp"
#include "tessera/data/sample_part.hpp"
#include "tessera/rundir/channel_record.hpp"

namespace tessera {

// Reduces the first channels of the first and the last sample to pictures, on whichever ranks are shown them.
class FieldPictures {
 public:
  FieldPictures() = default;
  // `output` is one sample's shape, with its channels first. `add` is given that part of it.
  FieldPictures(const Shape& output, const SamplePart& part, int64_t samples);

  void add(int64_t sample, int64_t channel, const ChannelValues& values);
  // Collective: rank 0's record gets the grid and all ranks' pictures.
  void gather(ChannelRecord& record, const Job& job) const;

 private:
  ChannelRecord form_;
  Shape output_;
  SamplePart part_;
  std::vector<double> pictures_;  // Each has its sample, its channel, its counts, and its sums of truths and errors.
};

}  // namespace tessera
