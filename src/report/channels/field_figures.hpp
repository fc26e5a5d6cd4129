#pragma once

#include "../markup.hpp"
#include "tessera/rundir/channel_record.hpp"

namespace tessera::report {

// Truth, prediction and error, as images or as curves, with their scales. The first two share theirs.
Markup field_figures(const ChannelRecord& record, const FieldPicture& picture);

}  // namespace tessera::report
