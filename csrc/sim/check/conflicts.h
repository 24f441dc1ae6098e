// Decides whether two accesses to the same bytes are a hazard (PTX ISA 8.7 and 8.9), and words the finding.
#pragma once

#include "sim/check/shadow.h"
#include "sim/exec/cluster.h"

namespace sim {

// A cluster's agents: its warps, then its timelines.
struct Agents {
  std::vector<const Timeline*> timelines;
  std::vector<u32> converged;  // For each warp, the tick up to which its lanes are ordered among themselves.

  u32 of(Timeline& timeline) {
    if (timeline.agent < 0) timeline.agent = converged.size() + timelines.size(), timelines.push_back(&timeline);
    return timeline.agent;
  }
  const Timeline* timeline(u32 agent) const {
    return agent < converged.size() ? nullptr : timelines[agent - converged.size()];
  }
};

// Checks an access against the records of the bytes that it touches, and records it.
void check_and_record(Warp& warp, Agents& agents, Mask lanes, const Access& access, Place place, u64 bytes);

}  // namespace sim
