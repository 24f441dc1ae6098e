// What instructions tell the checker. A cluster has no observer when checks are off.
#pragma once

#include "sim/exec/clock.h"
#include "sim/exec/program.h"

namespace sim {

enum class Scope : u8 { none, block, cluster, gpu };

// A sequence of asynchronous work that is observed to finish in order: the phases of an mbarrier, or the operations
// that one warp gave one unit. Work is numbered from 1, and a clock that has learnt tick n knows 1..n to be finished.
struct Timeline {
  const char* advice;  // How to wait for this work, for messages.
  int agent = -1;      // Its index in clocks, given by the checker.
};

struct Access {
  enum Kind : u8 { read, write, update };
  Kind kind = read;
  Scope scope = Scope::none;  // Set for atomic, volatile and other strong accesses.
  bool async_proxy = false;   // Made by TMA or a tensor core: ordinary writes reach it only through a proxy fence.
  // Asynchronous work is announced when it is issued, and counts as going on until this tick has been waited for.
  Timeline* timeline = nullptr;
  u32 tick = 0;
  const u8* value = nullptr;  // What a write stores. Racing writes of equal values are harmless.
};

class Observer {
 public:
  virtual ~Observer() = default;

  // The warp's current instruction touches memory on behalf of `lanes`. Called before the bytes change.
  virtual void access(Warp& warp, Mask lanes, const Access& access, Place place, u64 bytes) = 0;
  // The addresses of one warp-wide request, for the counts of bank conflicts and coalescing.
  virtual void request(Warp& warp, Mask lanes, const Place* places, u32 bytes) = 0;

  // Signals and waits. Unless `ordered`, they order execution but publish no writes: those need a fence.
  virtual void release(Warp& warp, Clock& into, bool ordered = true) = 0;
  virtual void acquire(Warp& warp, const Clock& from, bool ordered = true) = 0;
  // The same through a flag in memory.
  virtual void release_through(Warp& warp, Place flag, Scope scope, bool ordered) = 0;
  virtual void acquire_through(Warp& warp, Place flag, Scope scope, bool ordered) = 0;
  virtual void learn(Clock& clock, Timeline& timeline, u32 tick) = 0;
  virtual bool knows(const Clock& clock, const Timeline& timeline, u32 tick) const = 0;

  virtual void converge(Warp& warp) = 0;  // What its lanes have done so far is ordered among them.
  virtual void fence(Warp& warp, Scope scope, bool acquire, bool release) = 0;
  virtual void proxy_fence(Warp& warp, Space space) = 0;  // `generic` stands for all spaces.
  virtual void block_exits(Warp& last) = 0;
};

}  // namespace sim
