// The kernel before this one in its stream, which a programmatic dependent launch may overlap (PTX ISA 9.7.13.13).
#pragma once

#include "sim/exec/observer.h"

namespace sim {

// A cluster's attachment. The other kernel's end is tick 1.
struct Prerequisite {
  Timeline timeline{"Put griddepcontrol.wait before the first access to global memory."};
};

}  // namespace sim
