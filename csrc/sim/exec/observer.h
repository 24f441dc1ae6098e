// What instructions tell the checker. A cluster has no observer when checks are off.
#pragma once

#include "sim/exec/clock.h"
#include "sim/exec/program.h"

namespace sim {

constexpr u64 kTensorMapBytes = 128;

enum class Scope : u8 { none, block, cluster, gpu };

// The .sem and .scope qualifiers of an instruction.
struct Ordering {
  bool acquire = false, release = false;
  Scope scope = Scope::none;  // `none` for a weak access.
};

// The accesses that a fence is limited to.
enum class Restriction : u8 { none, shared, barrier_init };

// The way by which an access reaches memory (PTX ISA 8.6).
enum class Proxy : u8 {
  generic,
  async,        // TMA or a tensor core. It comes after ordinary accesses only through a proxy fence.
  barrier,      // An mbarrier's own instructions, which serve both.
  tensor_map,   // A read of a tensor map, through a cache of its own.
  noncoherent,  // ld.global.nc, which no write of the same kernel is sure to reach.
};

// A sequence of asynchronous work that is observed to finish in order: the phases of an mbarrier, or the operations
// that one warp gave one unit. Work is numbered from 1, and a clock that has learnt tick n knows 1..n to be finished.
struct Timeline {
  const char* advice;                // How to wait for this work, for messages.
  const Channel* barrier = nullptr;  // Of the mbarrier whose phases these are.
  int agent = -1;                    // Its index in clocks, given by the checker.
};

// Which lane makes which part of an access that a warp makes together: each `bytes` go to the next lane but `stride`.
struct Stripes {
  u8 bytes = 0;  // 0 if all the lanes access all of it.
  u8 stride = 1;
};

struct Access {
  enum Kind : u8 { read, write, update };
  Kind kind = read;
  Scope scope = Scope::none;  // Set for atomic, volatile and other strong accesses.
  Proxy proxy = Proxy::generic;
  // Asynchronous work is announced when it is issued, and counts as going on until this tick has been waited for.
  Timeline* timeline = nullptr;
  u32 tick = 0;
  const u8* value = nullptr;  // What a write stores. Racing writes of equal values are harmless.
  Stripes stripes = {};
};

// Whole cells of shared memory, as TMA and the tensor cores use it: for each KiB, a bit for each 16 bytes.
struct Footprint {
  static constexpr u32 kCellBytes = 16, kPageBytes = 64 * kCellBytes;
  std::vector<std::pair<u32, u64>> pages;

  void add(u32 offset) {
    u32 first = offset / kPageBytes * kPageBytes;
    auto page = std::find_if(pages.rbegin(), pages.rend(), [&](auto& entry) { return entry.first == first; });
    (page == pages.rend() ? pages.emplace_back(first, 0) : *page).second |= u64{1} << (offset - first) / kCellBytes;
  }
};

class Observer {
 public:
  virtual ~Observer() = default;

  // The warp's current instruction touches memory on behalf of `lanes`. Called before the bytes change.
  virtual void access(Warp& warp, Mask lanes, const Access& access, Place place, u64 bytes) = 0;
  // The same for a weak access through the async proxy, which is tracked a page at a time.
  virtual void sweep(Warp& warp, Mask lanes, const Access& access, Memory& shared, const Footprint& footprint) = 0;
  // The addresses of one warp-wide request, for the counts of bank conflicts and coalescing.
  virtual void request(Warp& warp, Mask lanes, const Place* places, u32 bytes) = 0;

  // Signals and waits. Relaxed ones order execution only, and need fences to order memory.
  virtual void release(Warp& warp, Mask lanes, Channel& into, Ordering ordering) = 0;
  virtual void acquire(Warp& warp, Mask lanes, const Channel& from, Ordering ordering) = 0;
  // The same through a flag in memory. A store `replaces` the flag's value, and an atomic builds on it.
  virtual void release_through(Warp& warp, Mask lanes, Place flag, Ordering ordering, bool replaces) = 0;
  virtual void acquire_through(Warp& warp, Mask lanes, Place flag, Ordering ordering) = 0;
  virtual void fence(Warp& warp, Mask lanes, Ordering ordering, Restriction restriction) = 0;
  virtual void proxy_fence(Warp& warp, Mask lanes, Space space) = 0;  // `generic` stands for all spaces.

  // The two halves of the tensor-map fence, and a copy's use of a map.
  virtual void release_maps(Warp& warp, Mask lanes, Scope scope) = 0;
  virtual void acquire_map(Warp& warp, int lane, Place map, Scope scope) = 0;
  virtual void use_map(Warp& warp, int lane, Place map, const Access& access) = 0;

  virtual u32 agent_of(Timeline& timeline) = 0;
  // Adds to what the warp's later arrivals on mbarriers tell their waiters.
  virtual void presume(Warp& warp, const Clock& presumed) = 0;
  virtual void arrives(Warp& warp, Place barrier) = 0;  // Before its release. Messages name early ones.
  virtual void block_exits(Warp& last) = 0;
};

}  // namespace sim
