// Watches one cluster: hands its signals to the orderer, and checks its accesses, its tensor maps and its blocks' exits.
#include "sim/check/checker.h"

#include "sim/check/conflicts.h"
#include "sim/check/ordering.h"
#include "sim/check/traffic.h"
#include "sim/exec/prerequisite.h"

namespace sim {
namespace {

constexpr size_t kRememberedArrivals = 64;

// An access that must be over before the block whose memory it touches exits.
struct Guest {
  u32 tick = 0;
  Mask lanes = 0;
  const Instruction* instruction = nullptr;
};

// The fences by which a block's threads have acquired a tensor map since it was last written.
struct AcquiredMap {
  u64 writes = 0;                           // Their fingerprint.
  std::map<std::pair<u32, int>, u32> ticks;  // Of the first fence of each agent and lane.
};

u32 count_warps(const Cluster& cluster) {
  return cluster.blocks.size() * round_up(cluster.grid.shape.block.count(), kLanes) / kLanes;
}

std::shared_ptr<Flags> prepare_grid(Grid& grid) {
  std::call_once(grid.observers_prepared, [&] {
    grid.observers_state = std::make_shared<Flags>();
    for (Memory& buffer : grid.buffers)
      if (buffer.writable) buffer.shadow = std::make_unique<PagedShadow>(buffer.size);
  });
  return grid.program.communicates ? std::static_pointer_cast<Flags>(grid.observers_state) : std::make_shared<Flags>();
}

class Checker final : public Observer {
 public:
  explicit Checker(Cluster& cluster)
      : cluster_(cluster), grid_(cluster.grid), orderer_(cluster, prepare_grid(grid_), count_warps(cluster)),
        guests_(cluster.blocks.size()) {
    agents_.arrivals.resize(count_warps(cluster));
  }

  ~Checker() override {
    for (const auto& [instruction, traffic] : traffic_)
      if (traffic.shared_requests || traffic.global_requests)
        grid_.report.add_traffic(grid_.program.source_of(*instruction), traffic);
  }

  void access(Warp& warp, Mask lanes, const Access& access, Place place, u64 bytes) override {
    begin_access(warp, lanes, access, *place.memory);
    if (place.memory->shadow) check_and_record(warp, agents_, lanes, access, place, bytes);
  }

  void sweep(Warp& warp, Mask lanes, const Access& access, Memory& shared, const Footprint& footprint) override {
    if (footprint.pages.empty()) return;
    begin_access(warp, lanes, access, shared);
    check_and_record(warp, agents_, lanes, access, shared, footprint);
  }

  void request(Warp& warp, Mask lanes, const Place* places, u32 bytes) override {
    count_request(traffic_[warp.instruction], lanes, places, bytes);
  }

  void release(Warp& warp, Mask lanes, Channel& into, Ordering ordering) override {
    orderer_.release(warp, lanes, into, ordering);
  }
  void acquire(Warp& warp, Mask lanes, const Channel& from, Ordering ordering) override {
    orderer_.acquire(warp, lanes, from, ordering);
  }
  void release_through(Warp& warp, Mask lanes, Place flag, Ordering ordering, bool replaces) override {
    orderer_.release_through(warp, lanes, flag, ordering, replaces);
  }
  void acquire_through(Warp& warp, Mask lanes, Place flag, Ordering ordering) override {
    orderer_.acquire_through(warp, lanes, flag, ordering);
  }
  void fence(Warp& warp, Mask lanes, Ordering ordering, Restriction restriction) override {
    orderer_.fence(warp, lanes, ordering, restriction);
  }
  void proxy_fence(Warp& warp, Mask lanes, Space space) override { orderer_.proxy_fence(warp, lanes, space); }
  void release_maps(Warp& warp, Mask lanes, Scope scope) override { orderer_.release_maps(warp, lanes, scope); }
  void presume(Warp& warp, const Clock& presumed) override { orderer_.presume(warp, presumed); }
  u32 agent_of(Timeline& timeline) override { return agents_.of(timeline); }

  void arrives(Warp& warp, Place barrier) override {
    std::deque<Agents::Arrival>& arrivals = agents_.arrivals[warp.agent];
    arrivals.push_back({warp.clock.tick(), warp.instruction, barrier});
    if (arrivals.size() > kRememberedArrivals) arrivals.pop_front();
  }

  void acquire_map(Warp& warp, int lane, Place map, Scope scope) override {
    u64 writes = 0;
    std::optional<Record> write = map.memory->shadow ? find_writes(map, kTensorMapBytes, writes) : std::nullopt;
    if (!write || (write->cluster != cluster_.index && scope != Scope::gpu)) return;
    access(warp, lane_bit(lane), {.proxy = Proxy::tensor_map}, map, kTensorMapBytes);
    AcquiredMap& acquired = maps_[{&warp.block, map.data()}];
    if (acquired.writes != writes) acquired = {writes, {}};
    acquired.ticks.try_emplace({warp.agent, lane}, warp.clock.tick());
  }

  void use_map(Warp& warp, int lane, Place map, const Access& copy) override {
    if (!map.memory->shadow) return;
    access(warp, lane_bit(lane), {Access::read, Scope::none, Proxy::tensor_map, copy.timeline, copy.tick}, map,
           kTensorMapBytes);
    u64 writes = 0;
    std::optional<Record> write = find_writes(map, kTensorMapBytes, writes);
    if (!write) return;
    const AcquiredMap& acquired = maps_[{&warp.block, map.data()}];
    Clock known = warp.clock.known_to_any(lane_bit(lane));
    for (auto [thread, tick] : acquired.ticks)
      if (acquired.writes == writes && has_lane(known.lanes_past(thread.first, kGlobal, tick), thread.second)) return;
    const Instruction& writer = grid_.program.code[write->instruction];
    warp.hazard(Kind::missing_fence, &writer, [&] {
      return cat(warp.opcode(), " by ", warp.name(lane_bit(lane)), " uses the tensor map in ",
                 describe(map, kTensorMapBytes), ", which ", warp.cite(writer),
                 " wrote, and its block has not acquired that map since. Put "
                 "fence.proxy.tensormap::generic.acquire.gpu on its address before the copy.");
    });
  }

  void block_exits(Warp& last) override {
    Clock known;
    for (const Warp& warp : cluster_.warps)
      if (&warp.block == &last.block) known.join(warp.clock.known_to_any(kAllLanes), kExecution);
    const std::vector<Guest>& guests = guests_[last.block.rank];
    for (u32 agent = 0; agent < guests.size(); ++agent) {
      const Guest& guest = guests[agent];
      Mask past = known.lanes_past(agent, kDone, guest.tick) |
                  lanes_past_through_flags(known, cluster_.index, agent, kDone, guest.tick);
      if (!(guest.lanes & ~past)) continue;
      Warp::Impersonation as_guest(last, guest.instruction);
      report_early_exit(last, last.block, agents_.work(agent) ? agents_.work(agent)->timeline : nullptr);
    }
  }

 private:
  void begin_access(Warp& warp, Mask lanes, const Access& access, Memory& memory) {
    if (access.timeline) agents_.work(agents_.of(*access.timeline))->issuer = &warp;
    if (memory.owner) {
      if (!memory.shadow) memory.shadow = std::make_unique<PagedShadow>(memory.size);
      if (access.timeline || memory.owner != &warp.block) note_guest(warp, lanes, access, *memory.owner);
    }
    if (grid_.options.starts_early && memory.space == Space::global) require_prerequisite(warp, lanes, memory);
  }

  // Nothing tells which buffers the previous kernel uses, so any may be one of them.
  void require_prerequisite(Warp& warp, Mask lanes, const Memory& memory) {
    const Timeline& previous = cluster_.attachments.get<Prerequisite>().timeline;
    if (warp.clock.known_to_all(lanes, previous.agent)[kDone]) return;
    warp.hazard(Kind::race, nullptr, [&] {
      return cat(warp.opcode(), " uses ", memory.name, " while the previous kernel may still be using it. ",
                 previous.advice);
    });
  }

  void require_started(Warp& warp, Mask lanes, const Block& host) {
    u32 count = cluster_.warps.size() / cluster_.blocks.size();
    for (const WarpClock::Group& group : warp.clock.groups) {
      bool has_heard = !(group.lanes & lanes);
      for (u32 agent = host.rank * count; !has_heard && agent < (host.rank + 1) * count; ++agent)
        has_heard = group.shared.lanes_past(agent, kDone, 1);
      if (has_heard) continue;
      return warp.hazard(Kind::race, nullptr, [&] {
        return cat(warp.opcode(), " by ", warp.name(lanes), " uses the shared memory of ", host.name(),
                   ", which may not have started yet. Begin the kernel with a cluster barrier.");
      });
    }
  }

  void note_guest(Warp& warp, Mask lanes, const Access& access, const Block& host) {
    if (host.exited_at) return report_early_exit(warp, host, nullptr);
    if (&host != &warp.block) require_started(warp, lanes, host);
    u32 agent = access.timeline ? agents_.of(*access.timeline) : warp.agent;
    std::vector<Guest>& guests = guests_[host.rank];
    if (agent >= guests.size()) guests.resize(agent + 1);
    u32 tick = access.timeline ? access.tick : warp.clock.tick();
    guests[agent] = {tick, guests[agent].tick == tick ? guests[agent].lanes | lanes : lanes, warp.instruction};
  }

  static void report_early_exit(Warp& warp, const Block& host, const Timeline* timeline) {
    warp.hazard(Kind::in_flight, host.exited_at, [&] {
      return cat(warp.opcode(), " may still use the memory of ", host.name(), " when that block exits at ",
                 warp.program.where(*host.exited_at), ". ",
                 timeline ? timeline->advice : "End the kernel with a cluster barrier.");
    });
  }

  Cluster& cluster_;
  Grid& grid_;
  Agents agents_;
  Orderer orderer_;
  std::vector<std::vector<Guest>> guests_;  // [block][agent]
  std::map<std::pair<const Block*, const u8*>, AcquiredMap> maps_;
  std::unordered_map<const Instruction*, Traffic> traffic_;
};

}  // namespace

std::unique_ptr<Observer> make_checker(Cluster& cluster) { return std::make_unique<Checker>(cluster); }

}  // namespace sim
