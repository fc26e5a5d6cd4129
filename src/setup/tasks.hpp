#pragma once

#include "tessera/setup/task.hpp"

namespace tessera {

const Task& next_token_task();
const Task& classification_task();
const Task& regression_task();

}  // namespace tessera
