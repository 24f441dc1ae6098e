// What tcgen05 instructions check of their target, their .cta_group (PTX ISA 9.7.16.5) and their operands.
#pragma once

#include "sim/exec/decoder.h"

namespace sim {

inline Block& peer_of(Warp& warp) { return warp.cluster.blocks[warp.block.rank ^ 1]; }

// The .cta_group of an instruction.
class BlockGroup {
 public:
  explicit BlockGroup(Decoder& d);
  // The warp's block, or its pair with the even block first. Faults if the peer is missing or has exited.
  std::vector<Block*> blocks(Warp& warp) const;
  void check(Warp& warp) const;  // That the kernel keeps to one group size, and that there is a peer if need be.

  int size;
};

void require_tcgen05(Decoder& d);
// Faults unless a descriptor has the fixed bits and a swizzling mode of PTX ISA 9.7.16.4.1.
u64 checked_matrix_descriptor(Warp& warp, u64 descriptor);
// The value that all 32 lanes of the warp must give an aligned instruction.
u32 warp_wide_value(Warp& warp, Mask lanes, Operand operand);

}  // namespace sim
