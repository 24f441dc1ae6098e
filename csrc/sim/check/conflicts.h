// Decides whether two accesses to the same bytes are a hazard (PTX ISA 8.7 and 8.9).
#pragma once

#include "sim/check/shadow.h"
#include "sim/exec/cluster.h"

namespace sim {

// A cluster's agents: its warps, then its timelines.
struct Agents {
  struct Arrival {
    u32 tick;
    const Instruction* instruction;
    Place barrier;
  };
  struct Work {
    const Timeline* timeline;
    const Warp* issuer = nullptr;
  };
  std::vector<std::deque<Arrival>> arrivals;  // Each warp's latest on mbarriers, for messages.
  std::vector<Work> works;

  u32 of(Timeline& timeline) {
    if (timeline.agent < 0) timeline.agent = arrivals.size() + works.size(), works.push_back({&timeline});
    return timeline.agent;
  }
  Work* work(u32 agent) { return agent < arrivals.size() ? nullptr : &works[agent - arrivals.size()]; }
};

enum class Hazard {
  unordered,    // Nothing says that the earlier access has happened.
  lanes_apart,  // Other lanes of its warp are known to be past it, but not the one that made it.
  narrow_atomics,
  unpublished,  // It has happened, but no release and acquire of enough scope order the two.
  unfenced,     // They are ordered, but go through different proxies.
  unreleased_map,
  noncoherent,
  // The rest are notes. docs/ordering.md says who relies on each.
  presumed,
  map_copy,
  unfenced_copy,
};

struct Conflict {
  Hazard hazard;
  Record old, now;  // With `lanes` narrowed to the threads at fault.
  Place place;
  u32 bytes;
};

// Checks an access against the records of the bytes that it touches, and records it.
void check_and_record(Warp& warp, Agents& agents, Mask lanes, const Access& access, Place place, u64 bytes);
void check_and_record(Warp& warp, Agents& agents, Mask lanes, const Access& access, Memory& shared,
                      const Footprint& footprint);
// Tells the kernel's writes to these bytes from earlier ones. Returns one of them, if there is any.
std::optional<Record> find_writes(Place place, u64 bytes, u64& fingerprint);

void report(Warp& warp, Agents& agents, const Conflict& conflict);

}  // namespace sim
