#pragma once

#include "markup.hpp"
#include "tessera/pipeline/schedule.hpp"

namespace tessera::report {

// A row for each rank, at the textbook's costs. A long step is drawn with fewer microbatches, and says so.
Markup pipeline_chart(ScheduleRequest request);

}  // namespace tessera::report
