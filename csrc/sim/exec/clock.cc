#include "sim/exec/clock.h"

namespace sim {

void Clock::join(const Clock& other, bool with_writes) {
  if (agents.size() < other.agents.size()) agents.resize(other.agents.size());
  for (size_t i = 0; i < other.agents.size(); ++i) {
    Knowledge& mine = agents[i];
    const Knowledge& theirs = other.agents[i];
    mine.done = std::max(mine.done, theirs.done);
    if (with_writes) mine.visible = std::max(mine.visible, theirs.visible);
    mine.fenced_shared = std::max(mine.fenced_shared, theirs.fenced_shared);
    mine.fenced_global = std::max(mine.fenced_global, theirs.fenced_global);
  }
  for (LogPrefix prefix : other.logs) join({prefix.log, prefix.done, with_writes ? prefix.visible : 0});
}

void Clock::join(LogPrefix prefix) {
  auto known = std::ranges::lower_bound(logs, prefix.log, {}, &LogPrefix::log);
  if (known == logs.end() || known->log != prefix.log) known = logs.insert(known, prefix);
  known->done = std::max(known->done, prefix.done);
  known->visible = std::max(known->visible, prefix.visible);
}

}  // namespace sim
