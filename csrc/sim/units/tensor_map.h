// Tensor maps (PTX ISA 5.5; the driver's cuTensorMapEncode*).
#pragma once

#include "call/launch.h"
#include "sim/ptx/types.h"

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
  // These types spread each 16 elements over 16 bytes of shared memory.
  bool is_padded() const { return type >= u8(TensorType::k16U4Align16B); }
  u32 shared_bytes(u32 elements) const { return is_padded() ? elements : elements * element_bits() / 8; }
};
static_assert(sizeof(TensorMap) == 128);

// XORs the 16-byte chunk index within each `span` bytes with the number of the 128-byte line.
constexpr u64 swizzled(u64 address, u32 span, u32 atom = 16) {
  return span > atom ? address ^ (address >> 7 & (span / atom - 1)) * atom : address;
}

}  // namespace sim
