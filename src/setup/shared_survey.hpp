#pragma once

#include "tessera/comm/job.hpp"
#include "tessera/data/file_survey.hpp"

namespace tessera {

// Collective. Rank 0 lists the files, and each is opened by one rank. It has no files if they cannot be listed.
FileSurvey share_survey(const FileSurveyor& surveyor, const Job& job);

}  // namespace tessera
