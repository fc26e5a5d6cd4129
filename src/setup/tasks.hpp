#pragma once

#include "tessera/setup/task.hpp"

namespace tessera {

const Task& next_token_task();
const Task& network_task();

}  // namespace tessera
