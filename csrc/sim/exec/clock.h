// Vector clocks. An agent is a warp or a timeline of asynchronous work, numbered within its cluster.
#pragma once

#include "sim/base.h"

namespace sim {

// How far the holder of a clock is known to come after one agent. Each level implies the one before.
struct Knowledge {
  u32 done = 0;           // The agent has executed this far.
  u32 visible = 0;        // Its writes so far were released and acquired.
  u32 fenced_shared = 0;  // They have passed a proxy fence too.
  u32 fenced_global = 0;

  void join(Knowledge other) {
    *this = {std::max(done, other.done), std::max(visible, other.visible), std::max(fenced_shared, other.fenced_shared),
             std::max(fenced_global, other.fenced_global)};
  }
};

struct ReleaseLog;

// How many of the releases through one flag in memory are known: how a cluster knows of others.
struct LogPrefix {
  const ReleaseLog* log;
  u32 done, visible, fenced;
};

struct Clock {
  std::vector<Knowledge> agents;
  std::vector<LogPrefix> logs;  // Sorted by log.

  Knowledge of(u32 agent) const { return agent < agents.size() ? agents[agent] : Knowledge{}; }
  Knowledge& at(u32 agent) {
    if (agent >= agents.size()) agents.resize(agent + 1);
    return agents[agent];
  }
  // Takes in what `other` knows; of its writes, only if `with_writes`.
  void join(const Clock& other, bool with_writes = true);
  void join(LogPrefix prefix);
};

}  // namespace sim
