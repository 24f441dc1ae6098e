// The cost of one warp-wide request to memory.
#pragma once

#include "sim/exec/report.h"

namespace sim {

// `places` is indexed by lane, and each lane moves `bytes`.
void count_request(Traffic& traffic, Mask lanes, const Place* places, u32 bytes);

}  // namespace sim
