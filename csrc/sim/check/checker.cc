// Keeps the happens-before order of one cluster. Each warp is an agent whose tick advances whenever it synchronizes.
#include "sim/check/checker.h"

#include "sim/check/conflicts.h"
#include "sim/check/flags.h"
#include "sim/check/traffic.h"
#include "sim/exec/prerequisite.h"

namespace sim {
namespace {

// A fence turns later relaxed signals into releases of what came before it, and earlier relaxed waits into acquires.
struct Fences {
  Clock released, released_widely, acquired, acquired_widely;
};

// An access that must be over before the block whose memory it touches exits.
struct Guest {
  u32 tick = 0;
  const Instruction* instruction = nullptr;
};

class Checker final : public Observer {
 public:
  explicit Checker(Cluster& cluster) : cluster_(cluster), grid_(cluster.grid), guests_(cluster.blocks.size()) {
    std::call_once(grid_.observers_prepared, [&] {
      grid_.observers_state = std::make_shared<Flags>();
      for (Memory& buffer : grid_.buffers)
        if (buffer.writable) buffer.shadow = std::make_unique<PagedShadow>(buffer.size);
    });
    flags_ =
        grid_.program.communicates ? std::static_pointer_cast<Flags>(grid_.observers_state) : std::make_shared<Flags>();
    u32 warps = cluster.blocks.size() * round_up(grid_.shape.block.count(), kLanes) / kLanes;
    agents_.converged.resize(warps);
    fences_.resize(warps);
  }

  ~Checker() override {
    for (const auto& [instruction, traffic] : traffic_)
      if (traffic.shared_requests || traffic.global_requests)
        grid_.report.add_traffic(grid_.program.source_of(*instruction), traffic);
  }

  void access(Warp& warp, Mask lanes, const Access& access, Place place, u64 bytes) override {
    Memory& memory = *place.memory;
    if (memory.owner) {
      if (!memory.shadow) memory.shadow = std::make_unique<PagedShadow>(memory.size);
      if (access.timeline || memory.owner != &warp.block) note_guest(warp, access, *memory.owner);
    }
    if (grid_.options.starts_early && memory.space == Space::global) require_prerequisite(warp, memory);
    if (memory.shadow) check_and_record(warp, agents_, lanes, access, place, bytes);
  }

  void request(Warp& warp, Mask lanes, const Place* places, u32 bytes) override {
    count_request(traffic_[warp.instruction], lanes, places, bytes);
  }

  void release(Warp& warp, Clock& into, bool ordered) override {
    into.join(warp.clock, ordered);
    if (!ordered) into.join(fences_[warp.agent].released);
    converge(warp);
  }

  void acquire(Warp& warp, const Clock& from, bool ordered) override {
    warp.clock.join(from, ordered);
    if (!ordered) fences_[warp.agent].acquired.join(from);
  }

  void release_through(Warp& warp, Place flag, Scope scope, bool ordered) override {
    if (flag.memory->space == Space::local) return;
    const Fences& fences = fences_[warp.agent];
    const Clock nothing, &local = ordered ? warp.clock : fences.released;
    ReleaseLog* log = flags_->for_release(flag, !local.agents.empty());
    if (!log) return;
    log->append(cluster_.index, warp.clock, local,
                scope != Scope::gpu ? nothing
                : ordered           ? warp.clock
                                    : fences.released_widely);
    converge(warp);
  }

  void acquire_through(Warp& warp, Place flag, Scope scope, bool ordered) override {
    const ReleaseLog* log = flags_->find(flag);
    if (!log) return;
    bool wide = scope == Scope::gpu;
    if (ordered || log->tracks_relaxed) log->acquire(cluster_.index, warp.clock, ordered, ordered && wide);
    if (ordered) return;
    log->acquire(cluster_.index, fences_[warp.agent].acquired, true, false);
    if (wide) log->acquire(cluster_.index, fences_[warp.agent].acquired_widely, true, true);
  }

  void learn(Clock& clock, Timeline& timeline, u32 tick) override {
    clock.at(agents_.of(timeline)).join({tick, tick, 0, 0});
  }

  bool knows(const Clock& clock, const Timeline& timeline, u32 tick) const override {
    return tick == 0 || (timeline.agent >= 0 && clock.of(timeline.agent).done >= tick);
  }

  void converge(Warp& warp) override { agents_.converged[warp.agent] = advance(warp); }

  void fence(Warp& warp, Scope scope, bool acquires, bool releases) override {
    Fences& fences = fences_[warp.agent];
    if (acquires) warp.clock.join(std::exchange(fences.acquired, {}));
    if (acquires && scope == Scope::gpu) warp.clock.join(std::exchange(fences.acquired_widely, {}));
    if (releases) fences.released = warp.clock;
    if (releases && scope == Scope::gpu) fences.released_widely = warp.clock;
    advance(warp);
  }

  void proxy_fence(Warp& warp, Space space) override {
    for (Knowledge& known : warp.clock.agents) {
      if (space != Space::global) known.fenced_shared = known.done;
      if (space == Space::global || space == Space::generic) known.fenced_global = known.done;
    }
    for (LogPrefix& prefix : warp.clock.logs)
      if (space == Space::global || space == Space::generic) prefix.fenced = prefix.done;
    advance(warp);
  }

  void block_exits(Warp& last) override {
    Clock known;
    for (const Warp& warp : cluster_.warps)
      if (&warp.block == &last.block) known.join(warp.clock);
    const std::vector<Guest>& guests = guests_[last.block.rank];
    for (u32 agent = 0; agent < guests.size(); ++agent) {
      const Guest& guest = guests[agent];
      if (std::max(known.of(agent).done, known_through_flags(known, cluster_.index, agent).done) >= guest.tick)
        continue;
      Warp::Impersonation as_guest(last, guest.instruction);
      report_early_exit(last, last.block, agents_.timeline(agent));
    }
  }

 private:
  // Returns the tick that ends.
  static u32 advance(Warp& warp) {
    Knowledge& own = warp.clock.at(warp.agent);
    ++own.visible;
    return own.done++;
  }

  // Nothing tells which buffers the previous kernel uses, so any may be one of them.
  void require_prerequisite(Warp& warp, const Memory& memory) {
    const Timeline& previous = cluster_.attachments.get<Prerequisite>().timeline;
    if (knows(warp.clock, previous, 1)) return;
    warp.hazard(Kind::race, nullptr, [&] {
      return cat(warp.opcode(), " uses ", memory.name, " while the previous kernel may still be using it. ",
                 previous.advice);
    });
  }

  void note_guest(Warp& warp, const Access& access, const Block& host) {
    if (host.exited_at) return report_early_exit(warp, host, nullptr);
    u32 agent = access.timeline ? agents_.of(*access.timeline) : warp.agent;
    std::vector<Guest>& guests = guests_[host.rank];
    if (agent >= guests.size()) guests.resize(agent + 1);
    guests[agent] = {access.timeline ? access.tick : warp.clock.of(agent).done, warp.instruction};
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
  std::vector<Fences> fences_;
  std::vector<std::vector<Guest>> guests_;  // [block][agent]
  std::shared_ptr<Flags> flags_;
  std::unordered_map<const Instruction*, Traffic> traffic_;
};

}  // namespace

std::unique_ptr<Observer> make_checker(Cluster& cluster) { return std::make_unique<Checker>(cluster); }

}  // namespace sim
