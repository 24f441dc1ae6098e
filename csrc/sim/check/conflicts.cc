#include "sim/check/conflicts.h"

#include "sim/check/flags.h"

namespace sim {
namespace {

// Of the reads and atomics that other clusters made, a cell keeps a few: any of them shows a race with a write.
constexpr u32 kForeignRecords = 4;

enum class Hazard { none, unordered, unpublished, unfenced };

class Visit {
 public:
  Visit(Warp& warp, Agents& agents, Mask lanes, const Access& access, Place place)
      : warp_(warp), agents_(agents), access_(access), place_(place), global_(place.memory->space == Space::global),
        now_{access.timeline ? access.tick : warp.clock.of(warp.agent).done,
             warp.instruction->index,
             u32(warp.cluster.index),
             lanes,
             u16(access.timeline ? agents.of(*access.timeline) : warp.agent),
             0,
             access.kind,
             access.scope,
             access.async_proxy,
             access.timeline != nullptr,
             access.kind == Access::read && !std::has_single_bit(lanes)} {}

  void touch(Cell& cell, u64 cell_offset, u16 bytes) {
    cell_offset_ = cell_offset;
    now_.bytes = bytes;
    Record fresh = now_;
    bool overwrites = now_.kind == Access::write && now_.scope == Scope::none;
    u32 foreign = 0;
    for (Record* old = cell.begin(); old != cell.end();) {
      if (old->bytes & bytes && (old->kind != Access::read || now_.kind != Access::read)) check(*old, fresh);
      bool crowded = old->cluster != now_.cluster && (old->kind == Access::read || old->scope != Scope::none) &&
                     ++foreign > kForeignRecords;
      if (crowded || absorb(*old, fresh) || (overwrites && !(old->bytes &= ~bytes))) cell.erase(old);
      else ++old;
    }
    cell.push(fresh);
  }

 private:
  bool same_agent(const Record& old) const { return old.agent == now_.agent && old.cluster == now_.cluster; }

  // Lets the new record stand for an old one of the same sort, if it can.
  bool absorb(const Record& old, Record& fresh) const {
    if (!same_agent(old) || old.kind != now_.kind || old.scope != now_.scope) return false;
    bool one_request = old.tick == now_.tick && old.instruction == now_.instruction;
    if (one_request && (global_ || now_.asynchronous)) {  // Lanes are told apart in shared memory only, to save space.
      fresh.bytes |= old.bytes, fresh.lanes |= old.lanes, fresh.any_lane = true;
      return true;
    }
    if (old.bytes & ~now_.bytes) return false;
    if (now_.kind != Access::write && !now_.asynchronous && old.tick > agents_.converged[now_.agent])
      fresh.lanes |= old.lanes, fresh.any_lane |= old.any_lane;
    return true;
  }

  bool morally_strong(const Record& old) const {
    Scope scope = std::min(old.scope, now_.scope);
    if (scope == Scope::none || scope == Scope::gpu) return scope == Scope::gpu;
    if (old.cluster != now_.cluster) return false;
    return scope == Scope::cluster || (!old.asynchronous && &warp_.cluster.warps[old.agent].block == &warp_.block);
  }

  // Threads that hold copies of a value often all store it.
  bool is_replica(const Record& old) const {
    if (old.kind != Access::write || now_.kind != Access::write) return false;
    if (old.asynchronous) return !old.async_proxy && old.instruction == now_.instruction && old.tick == now_.tick;
    if (!access_.value) return false;
    for (int byte : Lanes{Mask(old.bytes & now_.bytes)})
      if (place_.memory->data[cell_offset_ + byte] != access_.value[cell_offset_ + byte - place_.offset]) return false;
    return true;
  }

  Hazard judge(const Record& old, Knowledge known) const {
    if (known.done < old.tick) return Hazard::unordered;
    if (old.kind == Access::read) return Hazard::none;
    if (!old.asynchronous && known.visible < old.tick) return Hazard::unpublished;
    bool crosses_proxies = now_.async_proxy && now_.asynchronous && !old.async_proxy && !old.asynchronous;
    return crosses_proxies && (global_ ? known.fenced_global : known.fenced_shared) < old.tick ? Hazard::unfenced
                                                                                               : Hazard::none;
  }

  Hazard judge(const Record& old) const {
    bool local = old.cluster == now_.cluster;
    if (local && old.agent == warp_.agent && old.tick > agents_.converged[old.agent] &&
        (old.any_lane ? !(old.lanes & now_.lanes) : old.lanes & ~now_.lanes))
      return Hazard::unordered;
    Knowledge known = local ? warp_.clock.of(old.agent) : Knowledge{};
    Hazard hazard = judge(old, known);
    if (hazard == Hazard::none || warp_.clock.logs.empty()) return hazard;
    known.join(known_through_flags(warp_.clock, old.cluster, old.agent));
    return judge(old, known);
  }

  void check(const Record& old, Record& fresh) const {
    if (morally_strong(old)) return;
    Hazard hazard = judge(old);
    if (hazard == Hazard::none) return;
    if (!is_replica(old)) report(old, hazard);
    else if (same_agent(old)) fresh.lanes |= old.lanes, fresh.any_lane = true;
  }

  std::string author_of(const Record& old) const {
    if (old.cluster != now_.cluster) {
      bool single = warp_.cluster.blocks.size() == 1;
      return cat(single ? "block " : "the cluster of block ", warp_.cluster.grid.first_block_of(old.cluster).text());
    }
    Mask others = old.agent == warp_.agent && old.lanes & ~now_.lanes ? old.lanes & ~now_.lanes : old.lanes;
    return warp_.cluster.warps[old.agent].name(others);
  }

  std::string advice(const Record& old, Hazard hazard) const {
    bool local = old.cluster == now_.cluster;
    if (hazard == Hazard::unfenced)
      return cat("and no proxy fence lies between them. Put fence.proxy.async", global_ ? ".global" : "",
                 " after the ordinary stores, before the barrier that follows them.");
    if (hazard == Hazard::unpublished)
      return "and only relaxed operations, or too narrow a scope, lie between them. Signal with release and wait with "
             "acquire, or put a fence before the signal and after the wait.";
    if (old.asynchronous)
      return cat(
          "and nothing says that it has finished. ",
          local ? agents_.timeline(old.agent)->advice : "Wait for it, then signal with release and wait with acquire.");
    if (!local)
      return "and nothing orders the two. Let each block write its own part, use atomics, or synchronize through a "
             "flag.";
    return cat("and nothing orders the two. Put a ", old.agent == warp_.agent ? "warp barrier" : "barrier",
               " between them.");
  }

  void report(const Record& old, Hazard hazard) const {
    constexpr const char* kPresent[] = {" reads ", " writes ", " updates "};
    constexpr const char* kPast[] = {" read", " wrote", " updated"};
    const Instruction& other = warp_.program.code[old.instruction];
    Kind kind = hazard != Hazard::unordered ? Kind::missing_fence : old.asynchronous ? Kind::in_flight : Kind::race;
    warp_.hazard(kind, &other, [&] {
      u32 common = old.bytes & now_.bytes, first = std::countr_zero(common);
      return cat(
          warp_.opcode(), " by ", warp_.name(now_.lanes), kPresent[now_.kind],
          describe({place_.memory, cell_offset_ + first}, std::bit_width(common) - first), ", which ",
          warp_.cite(other),
          old.asynchronous ? cat(kPresent[old.kind], "asynchronously") : cat(" by ", author_of(old), kPast[old.kind]),
          ", ", advice(old, hazard));
    });
  }

  Warp& warp_;
  Agents& agents_;
  const Access& access_;
  Place place_;
  bool global_;
  Record now_;
  u64 cell_offset_ = 0;
};

}  // namespace

void check_and_record(Warp& warp, Agents& agents, Mask lanes, const Access& access, Place place, u64 bytes) {
  auto& shadow = static_cast<PagedShadow&>(*place.memory->shadow);
  Visit visit(warp, agents, lanes, access, place);
  for (u64 at = place.offset, end = at + bytes; at < end;) {
    PagedShadow::Page& page = shadow.page_at(at);
    std::unique_lock lock(page.mutex, std::defer_lock);
    if (!place.memory->owner) lock.lock();
    do {
      u64 first = at % kCellBytes, count = std::min(end - at, kCellBytes - first);
      visit.touch(page.cells[at / kCellBytes % PagedShadow::kPageCells], at - first, low_bits(count) << first);
      // A cluster on another thread that finds this record compares values, so they must land under the same lock.
      if (lock && access.value) std::memcpy(place.memory->data + at, access.value + (at - place.offset), count);
      at += count;
    } while (at < end && at % PagedShadow::kPageBytes);
  }
}

}  // namespace sim
