// Decoded kernels, kept from one launch to the next.
#pragma once

#include "sim/exec/program.h"

namespace sim {

// Like `load_program`, but remembers the latest kernels.
std::shared_ptr<const Program> cached_program(std::string_view ptx, std::string_view entry);

}  // namespace sim
