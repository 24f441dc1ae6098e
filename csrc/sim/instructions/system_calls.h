// The functions that the driver provides: vprintf and __assertfail.
#pragma once

#include "sim/exec/decoder.h"
#include "sim/instructions/arguments.h"

namespace sim {

void decode_system_call(Decoder& d, std::string_view name, const CallSite& site);

}  // namespace sim
