// Special registers that are fixed for a thread's life (PTX ISA 10). `mov` reads the clocks.
#include "sim/exec/cluster.h"
#include "sim/exec/linker.h"

namespace sim {
namespace {

const Shape& shape(const Warp& warp) { return warp.cluster.grid.shape; }
u32 multiprocessors(const Warp& warp) { return warp.cluster.grid.device.multiprocessors; }

#define SCALAR(name, bits, value)                                                                  \
  {                                                                                                \
    name, {                                                                                        \
      bits, []([[maybe_unused]] const Warp& w, [[maybe_unused]] int lane) -> u64 { return value; } \
    }                                                                                              \
  }
#define VECTOR(name, value) \
  SCALAR(name ".x", 32, value.x), SCALAR(name ".y", 32, value.y), SCALAR(name ".z", 32, value.z)

constexpr std::pair<std::string_view, SpecialRegisterInfo> kRegisters[] = {
    VECTOR("%tid", shape(w).block.unravel(w.index* kLanes + lane)),
    VECTOR("%ntid", shape(w).block),
    VECTOR("%ctaid", w.block.id),
    VECTOR("%nctaid", shape(w).grid),
    VECTOR("%clusterid", shape(w).in_clusters(w.block.id)),
    VECTOR("%nclusterid", shape(w).in_clusters(shape(w).grid)),
    VECTOR("%cluster_ctaid", shape(w).cluster.unravel(w.block.rank)),
    VECTOR("%cluster_nctaid", shape(w).cluster),
    SCALAR("%cluster_ctarank", 32, w.block.rank),
    SCALAR("%cluster_nctarank", 32, shape(w).cluster.count()),
    SCALAR("%is_explicit_cluster", 1, shape(w).cluster.count() > 1 ? kAllLanes : 0),
    SCALAR("%laneid", 32, lane),
    SCALAR("%warpid", 32, w.index),
    SCALAR("%nwarpid", 32, 64),
    SCALAR("%smid", 32, (w.cluster.index * shape(w).cluster.count() + w.block.rank) % multiprocessors(w)),
    SCALAR("%nsmid", 32, multiprocessors(w)),
    SCALAR("%gridid", 64, 1),
    SCALAR("%lanemask_eq", 32, lane_bit(lane)),
    SCALAR("%lanemask_lt", 32, low_bits(lane)),
    SCALAR("%lanemask_le", 32, low_bits(lane + 1)),
    SCALAR("%lanemask_gt", 32, ~low_bits(lane + 1)),
    SCALAR("%lanemask_ge", 32, ~low_bits(lane)),
    SCALAR("%dynamic_smem_size", 32, shape(w).dynamic_shared_bytes),
    SCALAR("%total_smem_size", 32, round_up(w.block.shared.size - kSharedStart, 128)),
    SCALAR("%reserved_smem_offset_begin", 32, 0),
    SCALAR("%reserved_smem_offset_0", 32, 0),
    SCALAR("%reserved_smem_offset_1", 32, kSharedStart / 4),
    SCALAR("%reserved_smem_offset_end", 32, kSharedStart),
    SCALAR("%reserved_smem_offset_cap", 32, kSharedStart),
    SCALAR("%aggr_smem_size", 32, round_up(w.block.shared.size, 128)),
};

}  // namespace

std::optional<SpecialRegisterInfo> find_special_register(std::string_view name) {
  for (const auto& [known, entry] : kRegisters)
    if (known == name) return entry;
  return std::nullopt;
}

}  // namespace sim
