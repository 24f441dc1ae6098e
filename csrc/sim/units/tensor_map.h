// Tensor maps, and the bytes that a tensor copy touches (PTX ISA 5.5; the driver's cuTensorMapEncode*).
#pragma once

#include "call/launch.h"
#include "sim/exec/cluster.h"

namespace sim {

using mgpu::call::TensorType;

// The hardware's 128 bytes are opaque, so this layout is the simulator's own. Dimensions are listed fastest first.
struct TensorMap {
  static constexpr int kMaxRank = 5;
  u64 address;
  u64 byte_strides[kMaxRank - 1];
  u32 last_index[kMaxRank];
  u16 box[kMaxRank];  // For im2col: the channels, then the pixels.
  s16 lower_corner[kMaxRank - 2], upper_corner[kMaxRank - 2];
  u8 element_strides[kMaxRank];
  u8 rank, type, swizzle_bytes;
  u8 swizzle_atom_shift;  // Swizzling moves 16 << this many bytes as one.
  u8 im2col, nan_fill;
  u8 unused[35];

  // Throws InputError where the driver would refuse.
  static TensorMap encode(const mgpu::call::TensorMap& description, u64 buffer_address, bool nan_fill = false);
  // The reason that this is not a valid map, or nothing.
  std::string problem() const;
  int element_bits() const;
  Type element_type() const;  // For reductions.
};
static_assert(sizeof(TensorMap) == 128);

// XORs the 16-byte chunk index within each `span` bytes with the number of the 128-byte line.
constexpr u64 swizzled(u64 address, u32 span, u32 atom = 16) {
  return span > atom ? address ^ (address >> 7 & (span / atom - 1)) * atom : address;
}

// A stretch of one row of a box. `offset` counts from the start of the box in shared memory, before swizzling.
struct BoxRun {
  u32 offset, bytes;
  u64 address;  // In global memory; 0 if out of bounds.
};

struct Box {
  std::vector<BoxRun> runs;
  u32 extent = 0;      // In shared memory.
  u32 data_bytes = 0;  // What the mbarrier is told.
};

enum class BoxMode { tile, four_rows, im2col };
// `offsets` are those of im2col. The map has no problem, and fits the mode and the number of coordinates.
Box plan_box(const TensorMap& map, BoxMode mode, std::span<const s64> coordinates, std::span<const s64> offsets);

}  // namespace sim
