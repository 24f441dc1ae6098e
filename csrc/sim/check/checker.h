// The checker: finds hazards from what instructions tell it.
#pragma once

#include "sim/exec/cluster.h"

namespace sim {

std::unique_ptr<Observer> make_checker(Cluster& cluster);

}  // namespace sim
