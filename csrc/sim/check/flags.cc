#include "sim/check/flags.h"

#include "sim/exec/cluster.h"

namespace sim {
namespace {

constexpr size_t kRelaxedFlags = 64, kRelaxedReleases = 4096;

Knowledge known_before(const ReleaseLog::Source& source, u32 length, u32 agent) {
  auto after = std::ranges::lower_bound(source.entries, length, {}, &ReleaseLog::Entry::position);
  if (after == source.entries.begin() || agent >= after[-1].agents.size()) return {};
  return after[-1].agents[agent];
}

}  // namespace

void ReleaseLog::append(u32 cluster, const Clock& executed, const Clock& local, const Clock& wide) {
  Source& source = sources[cluster];
  source.local.join(executed, false);
  source.local.join(local);
  Clock sum{source.entries.empty() ? std::vector<Knowledge>() : source.entries.back().agents,
            std::move(inherited.logs)};
  sum.join(executed, false);
  sum.join(wide);
  inherited.logs = std::move(sum.logs);
  source.entries.push_back({length++, std::move(sum.agents)});
}

void ReleaseLog::acquire(u32 cluster, Clock& clock, bool local_writes, bool foreign_writes) const {
  if (auto own = sources.find(cluster); own != sources.end()) clock.join(own->second.local, local_writes);
  clock.join(inherited, foreign_writes);
  clock.join({this, length, foreign_writes ? length : 0, 0});
}

Knowledge known_through_flags(const Clock& clock, u32 cluster, u32 agent) {
  Knowledge known;
  for (LogPrefix prefix : clock.logs) {
    auto source = prefix.log->sources.find(cluster);
    if (source == prefix.log->sources.end()) continue;
    Knowledge executed = known_before(source->second, prefix.done, agent);
    u32 fenced_here = known_before(source->second, prefix.fenced, agent).done;
    known.join({executed.done, known_before(source->second, prefix.visible, agent).visible, executed.fenced_shared,
                std::max(executed.fenced_global, fenced_here)});
  }
  return known;
}

// A block's memory may come to lie where that of an earlier one lay.
std::tuple<u64, u32, const Memory*, u64> Flags::key_of(Place place) {
  const Block* owner = place.memory->owner;
  return {owner ? owner->cluster.index : 0, owner ? owner->rank : 0, place.memory, place.offset};
}

ReleaseLog* Flags::find(Place place) {
  auto found = logs_.find(key_of(place));
  return found == logs_.end() ? nullptr : &found->second;
}

ReleaseLog* Flags::for_release(Place place, bool publishes) {
  ReleaseLog* log = find(place);
  if (!log && (publishes || logs_.size() < kRelaxedFlags)) {
    log = &logs_[key_of(place)];
    log->tracks_relaxed = logs_.size() <= kRelaxedFlags;
  }
  return publishes || (log && log->tracks_relaxed && log->length < kRelaxedReleases) ? log : nullptr;
}

}  // namespace sim
