// Blackwell's tensor memory (PTX ISA 9.7.16.1).
#pragma once

#include "sim/units/tcgen05_operands.h"
#include "sim/units/tcgen05_order.h"

namespace sim {

constexpr u32 kAllocationUnit = 32;  // In columns.

struct TensorAddress {
  u32 lane = 0, column = 0;

  TensorAddress() = default;
  explicit TensorAddress(u32 address) : lane(address >> 16), column(address & 0xFFFF) {}
};

// One block's. Cells are listed [column][lane].
class TensorMemory {
 public:
  static constexpr u8 kUndefinedCell = 0xF;

  static TensorMemory& of(Block& block);

  u32* cells(u32 column, u32 lane) { return &cells_[column * kTensorLanes + lane]; }
  // For each cell, a bit for each of its bytes that has no defined value.
  u8* undefined(u32 column, u32 lane) { return &undefined_[column * kTensorLanes + lane]; }
  // Announces an access by the warp's current instruction. Faults unless the columns are allocated.
  void touch(Warp& warp, const TensorAccess& access, u32 column, u32 count);

  std::optional<u32> allocate(Warp& warp, u32 count);
  void release(Warp& warp, u32 column, u32 count);
  std::string allocations() const;  // "columns 0..63 are allocated"

  const Instruction* relinquished_at = nullptr;
  const Instruction* last_allocation = nullptr;
  u32 last_count = kTensorColumns;
  u64 collectives = 0;  // The allocations and releases that it has begun together with its peer.

 private:
  void check_exit(Warp& last) const;

  Block* block_ = nullptr;
  std::vector<u32> cells_;
  std::vector<u8> undefined_;
  std::array<const Instruction*, kTensorColumns / kAllocationUnit> owners_{};
  TensorHistory history_;
};

}  // namespace sim
