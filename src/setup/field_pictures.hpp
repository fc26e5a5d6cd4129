#pragma once

#include <vector>

#include "channel_values.hpp"
#include "tessera/comm/job.hpp"
#include "tessera/rundir/channel_record.hpp"

namespace tessera {

// Reduces the first channels of the first and the last sample to pictures, on whichever rank is shown them.
class FieldPictures {
 public:
  FieldPictures() = default;
  // `output` is one sample's shape, with its channels first.
  FieldPictures(const Shape& output, int64_t samples);

  void add(int64_t sample, int64_t channel, const ChannelValues& values);
  // Collective: rank 0's record gets the grid and all ranks' pictures.
  void gather(ChannelRecord& record, const Job& job) const;

 private:
  ChannelRecord form_;
  std::vector<double> pictures_;  // Each has its sample, its channel, its truths and its errors.
};

}  // namespace tessera
