// Ctrl-C during a simulation.
#pragma once

#include "sim/exec/grid.h"

namespace sim {

// Runs the grid. Ctrl-C stops it with Interrupted, and still reaches whoever handled it before.
void run_interruptibly(Grid& grid);

}  // namespace sim
