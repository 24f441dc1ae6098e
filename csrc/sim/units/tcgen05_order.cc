// The waits, fences and commits that order tcgen05 work (PTX ISA 9.7.16.8.5, 9.7.16.11 and 9.7.16.12).
//
// The ISA's patterns put a tcgen05.fence on both sides of a synchronization, and a kernel that has any such fence is
// held to them. Triton and CUTLASS emit none: there, finished work passes between threads by release and acquire,
// with a note.
#include "sim/units/tcgen05_order.h"

#include "sim/exec/names.h"

#include "sim/units/mbarrier.h"
#include "sim/units/tcgen05_operands.h"

namespace sim {
namespace {

using Record = TensorHistory::Record;

struct WarpOrder {
  std::map<int, TensorPipeline> pipelines;  // By lane.
  Clock at_last_fence;                      // What it knew at its last tcgen05.fence::after_thread_sync.
};

struct ClusterOrder {
  std::vector<const Timeline*> timelines;  // Of all tcgen05 work.
  std::optional<bool> has_fences;
};

bool kernel_has_fences(Warp& warp) {
  std::optional<bool>& found = warp.cluster.attachments.get<ClusterOrder>().has_fences;
  if (!found)
    found = std::ranges::any_of(warp.program.code, [](auto& at) { return at.opcode.starts_with("tcgen05.fence"); });
  return *found;
}

void pass_fence(Cluster& cluster, Clock& clock, bool before_sync) {
  for (const Timeline* timeline : cluster.attachments.get<ClusterOrder>().timelines) {
    if (timeline->agent < 0) continue;
    const Knowledge& known = clock.of(timeline->agent);
    clock.learn(timeline->agent, kAllLanes,
                before_sync ? Knowledge({kTensorFenced}, known[kOwn]) : Knowledge({kOwn}, known[kTensorFenced]));
  }
}

// The ISA's pairs, and one that it leaves out but Triton and CUTLASS rely on to reuse scales and A: a multiplication
// has read its operands before later work overwrites them. That one gets a note.
bool is_pipelined(const Record& old, const TensorAccess& now) {
  if (!old.pipeline || !now.pipeline) return false;
  if (!old.writes) return true;
  if (old.operation == TensorAccess::multiply)
    return now.operation == TensorAccess::shift || old.accumulator == now.accumulator;
  if (now.operation == TensorAccess::multiply || now.pipeline->last_multiply > old.tick) return true;
  return old.operation == TensorAccess::shift && now.operation == TensorAccess::copy_four_rows;
}

struct Hazard {
  Kind kind;
  std::string_view advice;
  bool is_note = false;
};

constexpr std::string_view kUnfinished = "nothing says that it has finished. ";
constexpr std::string_view kFenceAdvice =
    "the synchronization between them does not order tcgen05 work. Put tcgen05.fence::before_thread_sync before the "
    "signal, and tcgen05.fence::after_thread_sync after the wait.";

const Knowledge& at_last_fence(Warp& warp, const Timeline& timeline) {
  return warp.attachments.get<WarpOrder>().at_last_fence.of(timeline.agent);
}

std::optional<Hazard> judge(Warp& warp, const Record& old, const TensorAccess& now) {
  Mask threads = now.pipeline ? now.pipeline->thread : warp.alive;
  Knowledge known = warp.clock.known_to_all(threads, old.timeline->agent);
  if (known[kOwn] >= old.tick) {
    // A warp's own waits need no fence, and nor does a release, which is synchronous.
    if ((old.warp == &warp && !old.pipeline) || now.operation == TensorAccess::release ||
        at_last_fence(warp, *old.timeline)[kTensorFenced] >= old.tick)
      return std::nullopt;
    // Mosaic GPU fences only at its mbarriers, and passes loads and stores that it has waited for through bar.sync.
    if (!kernel_has_fences(warp) || (warp.cluster.grid.shape.is_from_mosaic && !old.pipeline))
      return Hazard{Kind::missing_fence, kFenceAdvice, true};
  }
  bool issued = warp.clock.known_to_all(threads, old.warp->agent)[kDone] >= old.warp_tick;
  // CUTLASS omits the wait at the end of a kernel, where the loaded values have been used.
  if (old.operation == TensorAccess::load && issued && now.operation == TensorAccess::release)
    return Hazard{Kind::in_flight, kUnfinished, true};
  bool pipelined = is_pipelined(old, now);
  std::optional<Hazard> beyond_the_isa;
  if (!old.writes && old.operation == TensorAccess::multiply) beyond_the_isa = {Kind::in_flight, kUnfinished, true};
  if (pipelined && old.pipeline == now.pipeline) return beyond_the_isa;
  if (pipelined && at_last_fence(warp, old.pipeline->issued)[kDone] >= old.tick) {
    now.pipeline->predecessors.learn(warp.observer->agent_of(*old.timeline), kAllLanes, Knowledge::ordered(old.tick));
    return beyond_the_isa;
  }
  if (known[kDone] >= old.tick || (pipelined && issued)) return Hazard{Kind::missing_fence, kFenceAdvice};
  if (!issued && !old.pipeline) return Hazard{Kind::race, "nothing orders the two. Put a barrier between them."};
  return Hazard{Kind::in_flight, kUnfinished};
}

void report(Warp& warp, const Block& host, const Record& old, const TensorAccess& now, u32 column, Hazard hazard) {
  (warp.*(hazard.is_note ? &Warp::note : &Warp::hazard))(hazard.kind, old.instruction, [&] {
    const char* verb = now.operation == TensorAccess::release ? " releases" : now.writes ? " writes" : " reads";
    return cat(warp.opcode(), " by ", warp.name(), verb, " column ", column, alias_of_column(host, column), " of ",
               warp.cluster.blocks.size() > 1 ? cat("the tensor memory of ", host.name()) : "tensor memory", ", which ",
               warp.cite(*old.instruction), " by ", old.warp->name(), old.writes ? " writes" : " reads",
               " asynchronously, and ", hazard.advice, hazard.kind == Kind::in_flight ? old.timeline->advice : "");
  });
}

void decode_wait(Decoder& d) {
  require_tcgen05(d);
  d.converge();
  d.run([loads = d.name().ends_with("ld")](Warp& warp, Mask lanes) {
    TensorTransfers& transfers = TensorTransfers::of(warp);
    if (!loads) transfers.queue.commit(kAllLanes), transfers.queue.wait(warp, kAllLanes, 0);
    else if (warp.observer) warp.clock.learn(lanes, warp.observer->agent_of(transfers.loads), transfers.last_load);
  });
}

void decode_fence(Decoder& d) {
  require_tcgen05(d);
  d.run([before_sync = d.name().ends_with("before_thread_sync")](Warp& warp, Mask lanes) {
    if (!warp.observer) return;
    WarpOrder& order = warp.attachments.get<WarpOrder>();
    warp.clock.change(lanes, [&](LaneClock& clock) {
      pass_fence(warp.cluster, clock.shared, before_sync);
      if (!before_sync) order.at_last_fence.join(clock.shared);
    });
    for (auto& [lane, pipeline] : order.pipelines)
      if (before_sync && has_lane(lanes, lane))
        warp.clock.learn(pipeline.thread, warp.observer->agent_of(pipeline.issued), pipeline.tick);
  });
}

void commit(Warp& warp, int lane, MBarrier& barrier) {
  TensorPipeline& pipeline = TensorPipeline::of(warp, lane);
  Channel known{barrier.released.home, true, pipeline.predecessors, {}, {}};
  if (warp.observer) {
    // Until the work has finished, the barrier must outlive it.
    if (pipeline.tick)
      warp.observe(lane_bit(lane), {Access::read, Scope::cluster, Proxy::barrier, &pipeline.finished, pipeline.tick},
                   barrier.place, 8);
    warp.observer->release(warp, lane_bit(lane), known, {false, true, Scope::cluster});
    known.any.learn(warp.observer->agent_of(pipeline.finished), kAllLanes, Knowledge::ordered(pipeline.tick));
    pass_fence(warp.cluster, known.any, true);
  }
  pipeline.post(warp, [&warp, &barrier, known = std::move(known)] {
    barrier.released.join(known);
    barrier.arrive(warp);
  });
}

void decode_commit(Decoder& d) {
  BlockGroup group(d);
  d.required_choice({"mbarrier::arrive::one"});
  d.type({Type::b64});
  // Only the low 32 bits count: Triton passes a shared address where the ISA asks for a generic one.
  Address address = d.address(0, d.space());
  Operand multicast = d.flag("multicast::cluster") ? d.steering(1, Type::u16) : Operand{};
  d.run([=](Warp& warp, Mask lanes) {
    group.blocks(warp);
    for (int lane : Lanes{lanes}) {
      u32 at = warp.address_of(address, lane);
      if (!multicast) commit(warp, lane, MBarrier::at(warp, Space::shared_cluster, at, lane));
      for (int rank : Lanes{multicast ? warp.multicast_ranks(multicast, lane) : 0}) {
        u64 theirs = u64(rank) << kRankShift | (at & low_bits(kRankShift));
        commit(warp, lane, MBarrier::at(warp, Space::shared_cluster, theirs, lane));
      }
    }
  });
}

const Opcodes kOpcodes = {{"tcgen05.wait::ld", decode_wait},
                          {"tcgen05.wait::st", decode_wait},
                          {"tcgen05.fence::before_thread_sync", decode_fence},
                          {"tcgen05.fence::after_thread_sync", decode_fence},
                          {"tcgen05.commit", decode_commit}};

}  // namespace

TensorPipeline& TensorPipeline::of(Warp& warp, int lane) {
  auto [entry, is_new] = warp.attachments.get<WarpOrder>().pipelines.try_emplace(lane);
  if (is_new) warp.cluster.attachments.get<ClusterOrder>().timelines.push_back(&entry->second.finished);
  entry->second.thread = lane_bit(lane);
  return entry->second;
}

// One queue for the cluster keeps the order of every pipelined pair, across threads too.
void TensorPipeline::post(Warp& warp, std::function<void()> finish) {
  warp.cluster.post(warp, std::move(finish), &warp.cluster.attachments.get<ClusterOrder>());
}

TensorTransfers& TensorTransfers::of(Warp& warp) {
  size_t queues = warp.queues.size();
  TensorTransfers& transfers = warp.unit<TensorTransfers>();
  std::vector<const Timeline*>& timelines = warp.cluster.attachments.get<ClusterOrder>().timelines;
  if (warp.queues.size() > queues) timelines.insert(timelines.end(), {&transfers.loads, &transfers.queue.timeline});
  return transfers;
}

void TensorHistory::check_and_record(Warp& warp, const Block& host, const TensorAccess& access, u32 first, u32 count) {
  columns_.resize(kTensorColumns);
  Record now{access, &warp, warp.clock.tick(), warp.instruction};
  for (u32 column = first; column < first + count; ++column) {
    std::vector<Record>& records = columns_[column];
    for (Record& old : records) {
      if ((old.writes || now.writes) && (old.lanes & now.lanes).any())
        if (std::optional<Hazard> hazard = judge(warp, old, now)) report(warp, host, old, now, column, *hazard);
      if (now.writes || (!old.writes && old.timeline == now.timeline)) old.lanes &= ~now.lanes;
    }
    std::erase_if(records, [](const Record& old) { return old.lanes.none(); });
    if (now.timeline) records.push_back(now);
  }
}

}  // namespace sim
