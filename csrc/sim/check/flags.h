// Synchronization through flags in memory (PTX ISA 8.8: release and acquire patterns).
//
// A grid has too many warps for one vector clock. So each flag keeps a log of the clocks that were released through it,
// and a warp that acquires the flag notes only how long the log was.
#pragma once

#include "sim/exec/clock.h"
#include "sim/exec/memory.h"

namespace sim {

struct ReleaseLog {
  struct Entry {
    u32 position;
    std::vector<Knowledge> agents;  // All that the cluster has released to other clusters up to here.
  };
  struct Source {
    Clock local;  // All that it has released to itself.
    std::vector<Entry> entries;
  };

  // Appends a release by `cluster`: `executed` orders execution only, `local` and `wide` publish writes too.
  void append(u32 cluster, const Clock& executed, const Clock& local, const Clock& wide);
  // Adds the whole log to a clock of `cluster`.
  void acquire(u32 cluster, Clock& clock, bool local_writes, bool foreign_writes) const;

  u32 length = 0;
  bool tracks_relaxed = false;
  Clock inherited;  // The logs that the releasers knew of.
  std::unordered_map<u32, Source> sources;
};

// What `clock` knows, by way of flags, about an agent of any cluster.
Knowledge known_through_flags(const Clock& clock, u32 cluster, u32 agent);

class Flags {
 public:
  ReleaseLog* find(Place place);
  // Null for a relaxed access that is not worth following. Those order no data, and following them only turns a
  // `race` into the more helpful `missing-fence`; so a histogram's million counters need no logs.
  ReleaseLog* for_release(Place place, bool publishes);

 private:
  static std::tuple<u64, u32, const Memory*, u64> key_of(Place place);
  std::map<std::tuple<u64, u32, const Memory*, u64>, ReleaseLog> logs_;
};

}  // namespace sim
