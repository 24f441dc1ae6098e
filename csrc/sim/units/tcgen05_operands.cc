#include "sim/units/tcgen05_operands.h"

namespace sim {
namespace {

struct FirstGroup {
  const Instruction* instruction = nullptr;
  int size = 0;
};

}  // namespace

BlockGroup::BlockGroup(Decoder& d) : size(1 + d.required_choice({"cta_group::1", "cta_group::2"})) {
  require_tcgen05(d);
}

void BlockGroup::check(Warp& warp) const {
  FirstGroup& first = warp.cluster.attachments.get<FirstGroup>();
  if (!first.instruction) first = {warp.instruction, size};
  if (first.size != size)
    warp.fault(Kind::tmem_misuse,
               cat(warp.opcode(), " and ", warp.cite(*first.instruction),
                   " differ in .cta_group. Make all of a kernel's tcgen05 instructions collective, or none."),
               first.instruction);
  if (warp.cluster.blocks.size() % size)
    warp.fault(Kind::tmem_misuse, cat(warp.opcode(), " works on pairs of blocks, but the cluster has ",
                                      warp.cluster.blocks.size(), ". Launch clusters of an even size."));
}

std::vector<Block*> BlockGroup::blocks(Warp& warp) const {
  check(warp);
  if (size == 1) return {&warp.block};
  if (const Block& peer = peer_of(warp); peer.exited_at)
    warp.fault(Kind::tmem_misuse,
               cat(warp.opcode(), " needs its peer, ", peer.name(), ", which has exited at ",
                   warp.program.where(*peer.exited_at), ". Keep both blocks alive with a cluster barrier."),
               peer.exited_at);
  return {&warp.cluster.blocks[warp.block.rank & ~1], &warp.cluster.blocks[warp.block.rank | 1]};
}

void require_tcgen05(Decoder& d) {
  d.require(d.architecture() >= 100 && d.architecture() < 120, "tcgen05 needs a target such as sm_100a or sm_103a");
}

u64 checked_matrix_descriptor(Warp& warp, u64 descriptor) {
  u64 mode = descriptor >> 61;
  if (!bit_field(descriptor, 46, 3) && warp.cluster.grid.shape.is_from_mosaic) {
    warp.note(Kind::invalid_operand, nullptr, [&] {
      return cat(warp.opcode(), " has a matrix descriptor whose bit 46 is clear, and the ISA asks for it to be set.");
    });
    descriptor |= u64{1} << 46;
  }
  const char* problem = bit_field(descriptor, 46, 3) != 1 ? "bits 46 to 48 must hold 1, unlike in wgmma's descriptors"
                        : mode > 1 && mode % 2            ? "its swizzling mode must be 0, 1, 2, 4 or 6"
                        : bit_field(descriptor, 52, 1)    ? "the simulator lacks absolute leading addresses (bit 52)"
                                                          : nullptr;
  if (problem)
    warp.fault(Kind::invalid_operand,
               cat(warp.opcode(), " cannot use the matrix descriptor ", Hex{descriptor}, ": ", problem, "."));
  return descriptor;
}

u32 warp_wide_value(Warp& warp, Mask lanes, Operand operand) {
  if (lanes != kAllLanes)
    warp.fault(Kind::tmem_misuse, cat("only ", std::popcount(lanes), " threads of ", warp.name(), " execute ",
                                      warp.opcode(), ". All 32 must execute it together."));
  for (int lane = 1; lane < kLanes; ++lane)
    if (warp.get(operand, lane) != warp.get(operand, 0))
      warp.fault(Kind::tmem_misuse, cat("the threads of ", warp.name(), " give ", warp.opcode(),
                                        " different operands. All must give the same address and count."));
  return warp.get(operand, 0);
}

}  // namespace sim
