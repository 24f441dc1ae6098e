// Matrices that tensor cores read from shared memory through a descriptor (PTX ISA 9.7.15.5.1.2 and 9.7.16.3-4).
#pragma once

#include "sim/exec/cluster.h"

namespace sim {

constexpr int kChunkBytes = 16;

// How elements fill a 16-byte chunk: side by side, or as sixteen 4-bit or 6-bit ones and then padding.
struct ElementFormat {
  Type type = Type::b8;
  int padded_bits = 0;  // 4, 6, or 0 without padding.

  int per_chunk() const { return padded_bits ? 16 : 8 * kChunkBytes / bits_of(type); }
  int data_bytes() const { return padded_bits ? 2 * padded_bits : kChunkBytes; }
  // Gives each element of a padded chunk a byte: 4 bits lie in the middle of it, and 6 bits at its low end.
  void decompress(const u8* chunk, u8* out) const;
  // Expands whole chunks, which have been decompressed if they were padded.
  void unpack(const u8* bytes, int chunks, float* out) const;
};

// The `depth_bytes` of k that an instruction takes from some rows of a matrix, as the offsets of its chunks.
struct SharedOperand {
  SharedOperand() = default;
  // K-major chunks are listed [row][k]. MN-major ones are listed [k][row].
  SharedOperand(Warp& warp, u64 descriptor, ElementFormat format, int first_row, int rows, bool mn_major,
                int depth_bytes = 32);

  void announce(Warp& warp, Mask lanes, const Access& access, Memory& shared) const;
  // Gives [row][k] if K-major, else [k][row]. Calls `undefined` for rows with undefined elements.
  void unpack(Memory& shared, float* out, const std::function<void(int)>& undefined) const;

  std::span<const u32> chunks;  // The cluster keeps these, and the footprint, for all that use the same descriptor.
  const Footprint* footprint = nullptr;
  ElementFormat format;
  int rows = 0;
  bool mn_major = false;
};

}  // namespace sim
