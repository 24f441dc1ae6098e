// What the XLA handler and the C interface share: decoded kernels, the current options, and finished reports.
#pragma once

#include "call/launch.h"
#include "sim/exec/grid.h"

#define MGPU_SIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace sim {

// Like `load_program`, but remembers the latest kernels.
std::shared_ptr<const Program> cached_program(std::string_view ptx, std::string_view entry);

}  // namespace sim
