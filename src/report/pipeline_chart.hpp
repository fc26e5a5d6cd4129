#pragma once

#include "markup.hpp"
#include "tessera/pipeline/schedule.hpp"

namespace tessera::report {

// A row for each pipeline rank, at nominal costs. A long step is drawn with fewer microbatches, and says so.
Markup pipeline_chart(ScheduleRequest request);

}  // namespace tessera::report
