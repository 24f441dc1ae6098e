// The bytes that one tensor copy touches (PTX ISA 5.5).
#pragma once

#include "sim/units/tensor_map.h"

namespace sim {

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
