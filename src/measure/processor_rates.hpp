#pragma once

#include "tessera/measure/rate_meter.hpp"

// Each fits the time model's parameters to measured times.
namespace tessera {

// For this precision, or with a thorough meter for both. A quick one leaves a GPU's attention as `typical` has it.
Processor measure_device(RateMeter& meter, DType precision, const Processor& typical);

double measure_host_bandwidth(RateMeter& meter);

}  // namespace tessera
