// The arithmetic that all matrix instructions share.
//
// Elements of up to 32 bits travel as floats. That is exact for each input type and for each product, and the sums of
// one integer instruction stay below 2^24. An f32 accumulator takes the products one by one, in the order of k.
#pragma once

#include "sim/ptx/types.h"

namespace sim {

constexpr int kTileRows = 16;

// Expands `count` packed elements. tf32 drops its low 13 bits.
void unpack_elements(const u8* bytes, Type type, int count, float* out);

// out[n][16] = the sum over k of a[k][16] * b[n * n_stride + k * k_stride]. `columns` is a multiple of 4.
// With `onto`, the sums start from what `out` holds. `moderate` says that both operands are, which is faster.
void multiply_tile(const float* a, const float* b, int columns, int depth, int n_stride, int k_stride, float* out,
                   bool onto, bool moderate = false);
// Whether each value is zero or lies from 2^-63 up to 2^63. No product of such overflows, or loses bits to underflow.
bool are_moderate(const float* values, int count);

// A warp's 16-row fragments, as mma.sync and wgmma lay them out. `words` is [register][lane].
// Register r of A holds rows 8 * (r % 2) and on, and the (r / 2)th 16 bytes of k. `a` is [k][16].
void unpack_a_fragment(const u32* words, int registers, Type type, float* a);
// Start and finish sums[n][16] for an accumulator of `type` (f32, f16 or s32), whose rows number 8 or 16.
void begin_sums(const u32* words, int rows, int columns, Type type, float* sums);
void finish_sums(const float* sums, int rows, int columns, Type type, bool saturate, u32* words);

// Which elements of D come from undefined inputs: whole rows, by A, and whole columns, by B.
struct UndefinedLines {
  u32 rows = 0;
  std::array<u8, 32> columns{};  // A bit for each.

  void add_a_register(int index, Mask undefined);
  void add_column(int column) { columns[column / 8] |= 1 << column % 8; }
  Mask in_accumulator(int index, int rows_in_tile, Type type) const;
};

}  // namespace sim
