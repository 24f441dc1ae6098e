#include "sim/check/conflicts.h"

#include "sim/check/flags.h"

namespace sim {
namespace {

// Of the reads and atomics that other clusters made, a cell keeps a few. Where blocks cannot wait for each other, any
// of them shows a race with a write. Elsewhere the rest are set aside.
constexpr u32 kForeignRecords = 4;
constexpr u16 kAllBytes = low_bits(kCellBytes);
constexpr u8 kWholeCell = std::countr_zero(kCellBytes);

Level zone_of(const Warp& warp, const Access& access, const Memory& memory) {
  if (memory.space == Space::global) return kGlobal;
  if (access.proxy == Proxy::barrier && access.kind == Access::write) return kBarrierInit;
  return access.timeline || memory.owner == &warp.block ? kOwn : kPeer;
}

Record make_record(Warp& warp, Agents& agents, Mask lanes, const Access& access, Place place, u64 bytes) {
  Record record{access.timeline ? access.tick : warp.clock.tick(),
                warp.instruction->index,
                u32(warp.cluster.index),
                lanes,
                u16(access.timeline ? agents.of(*access.timeline) : warp.agent),
                0,
                access.kind,
                access.scope,
                zone_of(warp, access, *place.memory),
                access.proxy,
                access.timeline != nullptr,
                false,
                kWholeCell,
                u8(access.stripes.stride & 7)};
  if (access.stripes.bytes) {
    record.shift = std::countr_zero(access.stripes.bytes);
  } else if (!std::has_single_bit(lanes)) {
    record.any_lane = !access.timeline && access.kind == Access::write;
  } else if (bytes < kCellBytes && std::has_single_bit(bytes) && !(place.offset & (bytes - 1))) {
    record.shift = std::countr_zero(bytes);
    record.lanes = std::rotr(lanes, place.offset % kCellBytes >> record.shift);
  }
  return record;
}

class Visit {
 public:
  Visit(Warp& warp, Agents& agents, Mask lanes, const Access& access, Place place, u64 bytes)
      : warp_(warp), agents_(agents), access_(access), place_(place), lanes_(access.stripes.bytes ? kAllLanes : lanes),
        now_(make_record(warp, agents, lanes, access, place, bytes)) {}

  void touch(PagedShadow::Page& page, Cell& cell, u64 cell_offset, u16 bytes) {
    cell_offset_ = cell_offset;
    now_.bytes = bytes;
    Record fresh = now_;
    bool overwrites = now_.kind == Access::write && now_.scope == Scope::none, has_kin = false;
    if (page.retired && now_.scope != Scope::gpu) check_retired(*page.retired, fresh, overwrites);
    u32 foreign = 0;
    for (Record* old = cell.begin(); old != cell.end();) {
      bool stays = old->bytes & bytes && !(only_reads(*old) && now_.kind == Access::read) && check(*old, fresh);
      bool crowded = old->cluster != now_.cluster && (only_reads(*old) || old->scope != Scope::none) &&
                     ++foreign > kForeignRecords;
      bool gone = overwrites && !stays && !(old->bytes &= ~bytes);
      if (crowded && !gone && warp_.program.polls) retire(page, *old);
      if (crowded || gone || (is_kin(*old) && absorb(*old, fresh))) cell.erase(old);
      else has_kin |= is_kin(*old++);
    }
    // Having grown, the new record may stand for one that it could not before.
    bool grew = has_kin && (fresh.bytes != now_.bytes || fresh.lanes != now_.lanes);
    for (Record* old = cell.begin(); grew && old != cell.end();)
      if (is_kin(*old) && absorb(*old, fresh)) cell.erase(old);
      else ++old;
    cell.push(fresh);
  }

  // Does what `touch` would for each of some whole cells.
  void sweep(PagedShadow::Page& page, u64 page_offset, u64 cells) {
    bool overwrites = now_.kind == Access::write;
    if (page.uses_cells) {
      for (u64 left = cells; left; left &= left - 1)
        touch(page, page.cells[std::countr_zero(left)], page_offset + std::countr_zero(left) * kCellBytes, kAllBytes);
      if (!overwrites || ~cells) return;
      for (Cell& cell : page.cells) cell.clear();
      page.uses_cells = false;
    }
    now_.bytes = kAllBytes;
    Record fresh = now_;
    bool emptied = false;
    for (Sweep& old : page.sweeps) {
      u64 common = old.cells & cells;
      if (!common) continue;
      cell_offset_ = page_offset + std::countr_zero(common) * kCellBytes;
      if (overwrites || !only_reads(old.record)) check(old.record, fresh);
      if (overwrites || (is_kin(old.record) && !(old.record.lanes & ~now_.lanes))) emptied |= !(old.cells &= ~cells);
    }
    if (emptied) std::erase_if(page.sweeps, [](const Sweep& old) { return !old.cells; });
    page.sweeps.push_back({now_, cells});
  }

 private:
  static bool only_reads(const Record& old) { return old.kind == Access::read || old.superseded; }

  // Reads are kept apart from updates, at odd keys, so that a read looks at no other read.
  void retire(PagedShadow::Page& page, const Record& old) const {
    if (!page.retired) page.retired = std::make_unique<decltype(page.retired)::element_type>();
    (*page.retired)[cell_offset_ + only_reads(old)].push_back(old);
  }

  void check_retired(std::map<u64, std::vector<Record>>& retired, Record& fresh, bool overwrites) const {
    u64& checks_left = static_cast<PagedShadow&>(*place_.memory->shadow).checks_left_for_reads;
    for (u64 key = cell_offset_; key <= cell_offset_ + (now_.kind != Access::read); ++key) {
      auto found = retired.find(key);
      if (found == retired.end() || (!overwrites && found->second.size() > checks_left)) continue;
      // One more store of the value that is there changes nothing.
      if (overwrites && found->second.back().superseded && is_replica(found->second.back())) continue;
      if (!overwrites) checks_left -= found->second.size();
      for (Record& old : found->second)
        if (old.bytes & now_.bytes && !check(old, fresh) && overwrites) old.bytes &= ~now_.bytes;
      if (!std::erase_if(found->second, [](const Record& old) { return !old.bytes; })) continue;
      if (found->second.empty()) retired.erase(found);
    }
  }

  bool same_agent(const Record& old) const { return old.agent == now_.agent && old.cluster == now_.cluster; }
  bool is_kin(const Record& old) const {
    return same_agent(old) && old.kind == now_.kind && old.scope == now_.scope && old.proxy == now_.proxy &&
           !old.superseded;
  }
  bool same_stripes(const Record& old) const { return old.shift == now_.shift && old.stride == now_.stride; }

  // Lets the new record stand for as much of an old one as it can. True if nothing is left of that.
  bool absorb(Record& old, Record& fresh) const {
    if (same_stripes(old) && old.any_lane == fresh.any_lane) {
      bool together = old.tick == now_.tick && (old.instruction == now_.instruction || old.bytes == fresh.bytes);
      if (together && old.lanes == fresh.lanes) return fresh.bytes |= old.bytes, true;
      if (together && old.bytes == fresh.bytes) return fresh.lanes |= old.lanes, true;
      // Whatever comes after a lane's new access comes after its old one too.
      if (!(old.lanes & ~fresh.lanes)) return !(old.bytes &= ~fresh.bytes);
      if (!(old.bytes & ~fresh.bytes)) old.lanes &= ~fresh.lanes;
    }
    return old.bytes & fresh.bytes && all_know(old, old.zone) && !(old.bytes &= ~fresh.bytes);
  }

  bool morally_strong(const Record& old) const {
    Scope scope = std::min(old.scope, now_.scope);
    if (scope == Scope::none || scope == Scope::gpu) return scope == Scope::gpu;
    return scope == Scope::cluster ? old.cluster == now_.cluster : same_block(old);
  }

  bool same_block(const Record& old) const {
    return old.cluster == now_.cluster && !old.asynchronous && &warp_.cluster.warps[old.agent].block == &warp_.block;
  }

  // Threads that hold copies of a value often all store it.
  bool is_replica(const Record& old) const {
    if (old.kind != Access::write || now_.kind != Access::write) return false;
    if (old.asynchronous)
      return old.proxy == Proxy::generic && old.instruction == now_.instruction && old.tick == now_.tick;
    if (!access_.value) return false;
    for (int byte : Lanes{Mask(old.bytes & now_.bytes)})
      if (place_.memory->data[cell_offset_ + byte] != access_.value[cell_offset_ + byte - place_.offset]) return false;
    return true;
  }

  // The quick answer, which nearly every access gets: all these lanes know it of all the old access's warp.
  bool all_know(const Record& old, Level level) const {
    if (old.cluster != now_.cluster) return false;
    for (const WarpClock::Group& group : warp_.clock.groups)
      if (group.lanes & lanes_ && group.shared.of(old.agent)[level] < old.tick) return false;
    return true;
  }

  struct Gap {
    Mask old_lanes = 0, now_lanes = 0;
    bool knows_other_lanes = false;
    explicit operator bool() const { return now_lanes; }
  };

  // Finds a lane of the new access that does not know a lane of the old one to have reached this level.
  Gap find_gap(const Record& old, Level level) const {
    if (all_know(old, level)) return {};
    bool local = old.cluster == now_.cluster;
    for (const WarpClock::Group& group : warp_.clock.groups) {
      if (!(group.lanes & lanes_)) continue;
      bool knows_own = local && group.own_part(old.agent)[level] >= old.tick;
      if (knows_own && same_stripes(old) && old.lanes == now_.lanes && std::has_single_bit(old.lanes)) continue;
      Mask known = local ? group.shared.lanes_past(old.agent, level, old.tick) : 0;
      if (known != kAllLanes) known |= lanes_past_through_flags(group.shared, old.cluster, old.agent, level, old.tick);
      for (int byte : Lanes{known == kAllLanes ? 0 : Mask(old.bytes & now_.bytes)}) {
        Mask authors = old.lanes_at(byte);
        if (old.any_lane ? authors & known : !(authors & ~known)) continue;
        for (int lane : Lanes{now_.lanes_at(byte) & group.lanes}) {
          Mask missing = authors & ~known & ~(knows_own ? lane_bit(lane) : 0);
          if (old.any_lane ? missing == authors : missing) return {missing, lane_bit(lane), known || knows_own};
        }
      }
    }
    return {};
  }

  // Whether one lane has read a flag that another lane of its warp set after the old access.
  bool was_signalled(const Record& old, Gap gap) const {
    Clock known = warp_.clock.known_to_any(gap.now_lanes);
    return !(gap.old_lanes & ~lanes_past_through_flags(known, old.cluster, old.agent, kDone, old.tick));
  }

  std::optional<std::pair<Hazard, Gap>> judge(const Record& old) const {
    // An mbarrier's use is over once it has been executed.
    bool uses_barrier = old.kind == Access::read && old.proxy == Proxy::barrier;
    if (Gap gap = find_gap(old, uses_barrier ? kDone : old.zone)) {
      if (old.scope != Scope::none && now_.scope != Scope::none) return {{Hazard::narrow_atomics, gap}};
      if (same_agent(old) && warp_.instruction->opcode.starts_with("tensormap.cp")) return {{Hazard::map_copy, gap}};
      if (same_agent(old) && was_signalled(old, gap)) return {{Hazard::unpublished, gap}};
      if (gap.knows_other_lanes) return {{Hazard::lanes_apart, gap}};
      if (!find_gap(old, kDone)) return {{Hazard::unpublished, gap}};
      bool refills = old.asynchronous && now_.proxy == Proxy::async;
      return {{refills && !find_gap(old, kPresumed) ? Hazard::presumed : Hazard::unordered, gap}};
    }
    // Nothing keeps a non-coherent load before another thread's store.
    if (old.proxy == Proxy::noncoherent && !(same_agent(old) && same_stripes(old) && old.lanes == now_.lanes))
      return {{Hazard::noncoherent, {old.lanes, lanes_}}};
    // The end of an asynchronous read needs no proxy fence.
    if (now_.proxy == Proxy::generic || (old.kind == Access::read && old.asynchronous)) return std::nullopt;
    if (now_.proxy == Proxy::noncoherent) return {{Hazard::noncoherent, {old.lanes, lanes_}}};
    if (now_.proxy == Proxy::tensor_map)
      if (Gap gap = find_gap(old, same_block(old) ? kMapInBlock : kMapInGrid)) return {{Hazard::unreleased_map, gap}};
    if (now_.proxy != Proxy::async || old.proxy != Proxy::generic) return std::nullopt;
    Gap gap = find_gap(old, fenced(old.zone));
    if (!gap) return std::nullopt;
    bool reads_copy = now_.kind == Access::read && warp_.program.code[old.instruction].opcode.starts_with("cp.async");
    return {{reads_copy ? Hazard::unfenced_copy : Hazard::unfenced, gap}};
  }

  // True if the old access must be remembered even if the new one overwrites its bytes.
  bool check(Record& old, Record& fresh) const {
    if (morally_strong(old)) return false;
    auto verdict = judge(old);
    if (!verdict) return false;
    u32 common = old.bytes & now_.bytes, first = std::countr_zero(common);
    if (!is_replica(old)) {
      Conflict conflict{verdict->first, old, now_, {place_.memory, cell_offset_ + first}, u32(std::bit_width(common)) - first};
      conflict.old.lanes = verdict->second.old_lanes;
      conflict.now.lanes = std::has_single_bit(now_.lanes) ? verdict->second.now_lanes : lanes_;
      report(warp_, agents_, conflict);
    } else if (same_agent(old)) {
      fresh.lanes |= std::rotr(old.lanes_at(first), (first >> fresh.shift) * fresh.stride);
      fresh.any_lane = true;
    } else {
      old.superseded |= !(old.bytes & ~now_.bytes);
      return old.superseded;
    }
    return false;
  }

  Warp& warp_;
  Agents& agents_;
  const Access& access_;
  Place place_;
  Mask lanes_;
  Record now_;
  u64 cell_offset_ = 0;
};

// Calls f(page, cell, offset of the first byte, count of bytes, whether a lock is held) for the cells of a range.
template <class F>
void for_each_cell(Place place, u64 bytes, F f) {
  auto& shadow = static_cast<PagedShadow&>(*place.memory->shadow);
  for (u64 at = place.offset, end = at + bytes; at < end;) {
    PagedShadow::Page& page = shadow.page_at(at);
    std::unique_lock lock(page.mutex, std::defer_lock);
    if (!place.memory->owner) lock.lock();
    else if (!page.uses_cells) page.spread_sweeps();
    do {
      u64 count = std::min(end - at, kCellBytes - at % kCellBytes);
      f(page, page.cells[at / kCellBytes % PagedShadow::kPageCells], at, count, bool(lock));
      at += count;
    } while (at < end && at % PagedShadow::kPageBytes);
  }
}

}  // namespace

void check_and_record(Warp& warp, Agents& agents, Mask lanes, const Access& access, Place place, u64 bytes) {
  Visit visit(warp, agents, lanes, access, place, bytes);
  for_each_cell(place, bytes, [&](PagedShadow::Page& page, Cell& cell, u64 at, u64 count, bool locked) {
    visit.touch(page, cell, at - at % kCellBytes, low_bits(count) << at % kCellBytes);
    // A cluster on another thread that finds this record compares values, so they must land under the same lock.
    if (locked && access.value) std::memcpy(place.memory->data + at, access.value + (at - place.offset), count);
  });
}

void check_and_record(Warp& warp, Agents& agents, Mask lanes, const Access& access, Memory& shared,
                      const Footprint& footprint) {
  Visit visit(warp, agents, lanes, access, {&shared, 0}, kCellBytes);
  for (auto [offset, cells] : footprint.pages)
    visit.sweep(static_cast<PagedShadow&>(*shared.shadow).page_at(offset), offset, cells);
}

std::optional<Record> find_writes(Place place, u64 bytes, u64& fingerprint) {
  std::optional<Record> found;
  for_each_cell(place, bytes, [&](PagedShadow::Page&, Cell& cell, u64, u64, bool) {
    for (const Record& record : cell) {
      if (record.kind == Access::read) continue;
      found = record;
      fingerprint += (u64{record.cluster} << 48 ^ u64{record.agent} << 32 ^ record.tick) * 0x9E3779B97F4A7C15;
    }
  });
  return found;
}

}  // namespace sim
