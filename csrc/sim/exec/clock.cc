#include "sim/exec/clock.h"

namespace sim {

void Clock::join(const Clock& other, bool with_writes) {
  if (agents.size() < other.agents.size()) agents.resize(other.agents.size());
  for (size_t i = 0; i < other.agents.size(); ++i) {
    Knowledge theirs = other.agents[i];
    if (!with_writes) theirs.visible = 0;
    agents[i].join(theirs);
  }
  for (LogPrefix prefix : other.logs) join({prefix.log, prefix.done, with_writes ? prefix.visible : 0, prefix.fenced});
}

void Clock::join(LogPrefix prefix) {
  auto known = std::ranges::lower_bound(logs, prefix.log, {}, &LogPrefix::log);
  if (known == logs.end() || known->log != prefix.log) known = logs.insert(known, prefix);
  known->done = std::max(known->done, prefix.done);
  known->visible = std::max(known->visible, prefix.visible);
  known->fenced = std::max(known->fenced, prefix.fenced);
}

}  // namespace sim
