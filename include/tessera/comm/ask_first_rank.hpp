#pragma once

#include <functional>
#include <string>

#include "tessera/comm/job.hpp"

namespace tessera {

// Rank 0 alone looks at files and directories, so that all ranks act on one view. Collective.
inline std::string ask_first_rank(const Job& job, const std::function<std::string()>& question) {
  std::string answer;
  job.on_first_rank([&] { answer = question(); });
  job.broadcast(answer);
  return answer;
}

}  // namespace tessera
