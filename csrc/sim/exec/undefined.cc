#include "sim/exec/warp.h"

namespace sim {

void UndefinedValues::report(Warp& warp, const Instruction* origin, const std::string& effect) {
  warp.hazard(Kind::uninitialized, origin, [&] {
    return cat("in ", warp.opcode(), ", a value that was never written ", effect, ".",
               origin ? cat(" It comes from ", warp.cite(*origin), ".") : "", " Write that memory before reading it.");
  });
}

void UndefinedValues::propagate(Warp& warp, const Instruction& instruction, Mask active, Mask lanes) {
  Mark guard = of(instruction.guard);
  if ((guard.lanes & active) && instruction.writes.empty()) report(warp, guard.origin, "decides a branch");
  for (u32 slot : instruction.steering)
    if (marks_[slot].lanes & lanes) report(warp, marks_[slot].origin, "decides an address or a count");
  if (instruction.flow == Flow::manual) return;
  Mark any = guard;
  Mask all = kAllLanes;
  for (u32 slot : instruction.reads) {
    if (marks_[slot].lanes & lanes) any = {any.lanes | marks_[slot].lanes, marks_[slot].origin};
    all &= marks_[slot].lanes;
  }
  if (instruction.flow == Flow::all) any.lanes &= all;
  for (u32 slot : instruction.writes) assign(slot, lanes, any.lanes, any.origin);
}

}  // namespace sim
