// The ISA gives the places of scales and of sparsity metadata only as figures. These agree with CUTLASS's layouts.
#include "sim/units/tcgen05_product.h"

#include "sim/instructions/reals.h"
#include "sim/units/tensor_core.h"

namespace sim {
namespace {

constexpr int kMaxColumns = 256, kMaxDepth = 128, kMaxScales = 4;

// A matrix of rows and k, in either order.
struct Factor {
  void resize(int rows, int depth, bool mn_major) {
    values.resize(rows * depth), undefined.reset();
    row_stride = mn_major ? 1 : depth, k_stride = mn_major ? rows : 1;
  }
  float& at(int row, int k) { return values[row * row_stride + k * k_stride]; }
  void read(const SharedOperand& operand, Block& block, int depth) {
    resize(operand.rows, depth, operand.mn_major);
    operand.unpack(block.shared, values.data(), [&](int row) { undefined.set(row); });
  }

  std::vector<float> values;
  int row_stride, k_stride;
  std::bitset<kMaxColumns> undefined;  // By row.
};

struct Scratch {
  Factor a, b[2], scaled_b;
};

// Sixteen lanes of the accumulator, by the columns whose B lies in one block.
class Tile {
 public:
  Tile(Warp& warp, const Product& product, TensorMemory& memory, u32 lane, int first_row)
      : warp_(warp), product_(product), shape_(product.shape), memory_(memory), lane_(lane), first_row_(first_row) {}

  void load_a(Factor& shared) {
    int depth = shape_.k >> shape_.sparse;
    for (int row = 0; row < kTileRows; ++row) {
      float stored[kMaxDepth];
      if (product_.a.rows) {
        for (int k = 0; k < depth; ++k) stored[k] = shared.at(first_row_ + row, k);
        undefined_rows_ |= shared.undefined[first_row_ + row] << row;
      } else {
        u32 words[8];
        for (int i = 0; i < 8; ++i) words[i] = read(product_.a_column + i, lane_ + row, 0xF, row);
        shape_.a.unpack(reinterpret_cast<u8*>(words), 2, stored);
      }
      for (int k = 0; shape_.negated && k < depth; ++k) stored[k] = -stored[k];
      if (shape_.sparse) spread(stored, row);
      else
        for (int k = 0; k < depth; ++k) a_[k * kTileRows + row] = stored[k];
      for (int i = 0; i < shape_.scales_per_row; ++i) {
        bool undefined = false;
        a_scales_[row][i] = scale(product_.a_scale_column, first_row_ + row, shape_.a_scale_byte + i, undefined);
        undefined_rows_ |= undefined << row;
      }
    }
  }

  void accumulate(Factor& b, Factor& scaled_b, int first_column, int columns, u32 disabled_rows) {
    first_column_ = first_column, columns_ = columns, undefined_columns_ = b.undefined;
    for (int n = 0; shape_.scales_per_row && n < columns; ++n)
      for (int i = 0; i < shape_.scales_per_row; ++i) {
        bool undefined = false;
        b_scales_[n][i] = scale(product_.b_scale_column, first_column + n, shape_.b_scale_byte + i, undefined);
        if (undefined) undefined_columns_.set(n);
      }
    bool onto = product_.accumulates && shape_.accumulator == Type::f32;
    for (int n = 0; onto && n < columns; ++n) std::memcpy(sums_ + n * kTileRows, cells(n), sizeof(float[kTileRows]));
    for (int i = 0; onto && product_.input_factor != 1 && i < columns * kTileRows; ++i)
      sums_[i] *= product_.input_factor;
    if (needs_care(b)) multiply_carefully(b, onto);
    else if (shape_.scales_per_row) multiply_scaled(b, scaled_b, onto);
    else multiply_tile(a_, b.values.data(), columns, shape_.k, b.row_stride, b.k_stride, sums_, onto);
    for (int n = 0; n < columns; ++n) store_column(n, disabled_rows);
  }

 private:
  u32* cells(int n) { return memory_.cells(product_.d.column + first_column_ + n, lane_); }
  int scale_index(int k) const { return k * shape_.scales_per_row / shape_.k; }

  u32 read(u32 column, u32 lane, u8 bytes, int row) {
    if (*memory_.undefined(column, lane) & bytes) undefined_rows_ |= 1 << row;
    return *memory_.cells(column, lane);
  }

  // Each warp's 32 lanes hold their own copy of the scales, with 32 rows in a column.
  float scale(u32 first_column, int row, u32 byte, bool& undefined) {
    u32 column = first_column + row / 32, lane = lane_ / 32 * 32 + row % 32;
    undefined = *memory_.undefined(column, lane) >> byte & 1;
    u8 bits = *memory_.cells(column, lane) >> 8 * byte;
    return real_value(shape_.scale == Type::ue8m0 ? bits : bits & 0x7F, shape_.scale);
  }

  // The four bits that place two stored units of a row among four (9.7.16.10.8).
  u32 metadata(int row, int group) {
    bool interleaved = shape_.metadata_columns() == 1;
    int nibble = interleaved ? row / 8 * 4 + group % 4 : group % 8;
    u32 lane = lane_ + (interleaved ? row % 8 + group / 4 * 8 : row);
    return bit_field(read(product_.metadata_column + group / 8, lane, 1 << nibble / 2, row), 4 * nibble, 4);
  }

  // A unit is an element, half of a tf32, or a pair of packed 4-bit elements.
  void spread(const float* stored, int row) {
    int groups = 8 * shape_.metadata_columns(), width = shape_.k / groups;
    for (int k = 0; k < shape_.k; ++k) a_[k * kTileRows + row] = 0;
    for (int group = 0; group < groups; ++group) {
      u32 indices = metadata(row, group);
      bool valid = width == 2 ? indices == 0b0100 || indices == 0b1110 : indices % 4 != indices / 4;
      if (!valid && !(undefined_rows_ >> row & 1))
        warp_.hazard(Kind::invalid_operand, nullptr, [&] {
          return cat(warp_.opcode(), " finds the sparsity indices ", indices % 4, " and ", indices / 4, " in row ",
                     first_row_ + row, ". They must ", width == 2 ? "be 0 and 1, or 2 and 3." : "differ.");
        });
      for (int i = 0; i < width / 2; ++i) {
        int unit = width == 8 ? i / 2 : i;
        int k = group * width + bit_field(indices, 2 * unit, 2) * width / 4 + (width == 8 ? i % 2 : 0);
        a_[k * kTileRows + row] = stored[group * width / 2 + i];
        present_[row].set(k);
      }
    }
  }

  // Whether scaled elements could leave the range of a float, or a skipped element of B could make a NaN.
  bool needs_care(const Factor& b) const {
    auto extreme = [&](const float* scales) {
      return std::any_of(scales, scales + shape_.scales_per_row,
                         [](float s) { return s > 0x1p40f || (s && s < 0x1p-40f); });
    };
    if (shape_.scales_per_row && (std::any_of(a_scales_, a_scales_ + kTileRows, extreme) ||
                                  std::any_of(b_scales_, b_scales_ + columns_, extreme)))
      return true;
    return shape_.sparse && !std::ranges::all_of(b.values, [](float value) { return std::isfinite(value); });
  }

  void multiply_carefully(Factor& b, bool onto) {
    for (int n = 0; n < columns_; ++n)
      for (int row = 0; row < kTileRows; ++row) {
        float& sum = sums_[n * kTileRows + row];
        if (!onto) sum = 0;
        for (int k = 0; k < shape_.k; ++k) {
          if (shape_.sparse && !present_[row][k]) continue;
          double scale =
              shape_.scales_per_row ? double(a_scales_[row][scale_index(k)]) * b_scales_[n][scale_index(k)] : 1;
          sum += scale * a_[k * kTileRows + row] * b.at(n, k);
        }
      }
  }

  void multiply_scaled(Factor& b, Factor& scaled_b, bool onto) {
    float a[kMaxDepth * kTileRows];
    scaled_b.resize(columns_, shape_.k, true);
    for (int k = 0; k < shape_.k; ++k) {
      int i = scale_index(k);
      for (int row = 0; row < kTileRows; ++row) a[k * kTileRows + row] = a_[k * kTileRows + row] * a_scales_[row][i];
      for (int n = 0; n < columns_; ++n) scaled_b.at(n, k) = b.at(n, k) * b_scales_[n][i];
    }
    multiply_tile(a, scaled_b.values.data(), columns_, shape_.k, 1, columns_, sums_, onto);
  }

  u32 updated(u32 old, float sum) const {
    if (shape_.accumulator == Type::f32) return std::bit_cast<u32>(sum);
    if (!product_.accumulates) old = 0;
    if (shape_.accumulator == Type::f16)
      return real_bits(real_value(old, Type::f16) * product_.input_factor + sum, Type::f16);
    s64 total = s32(old) + s64(sum);
    return shape_.saturates ? saturate_s32(total) : total;
  }

  void store_column(int n, u32 disabled_rows) {
    u32* words = cells(n);
    u8* undefined = memory_.undefined(product_.d.column + first_column_ + n, lane_);
    u32 bad_rows = undefined_columns_[n] ? ~u32{0} : undefined_rows_;
    if (shape_.accumulator == Type::f32 && !disabled_rows && !bad_rows) {
      std::memcpy(words, sums_ + n * kTileRows, sizeof(float[kTileRows]));
      if (!product_.accumulates) std::memset(undefined, 0, kTileRows);
      return;
    }
    for (int row : Lanes{u16(~disabled_rows)}) {
      words[row] = updated(words[row], sums_[n * kTileRows + row]);
      if (has_lane(bad_rows, row)) undefined[row] = TensorMemory::kUndefinedCell;
      else if (!product_.accumulates) undefined[row] = 0;
    }
  }

  Warp& warp_;
  const Product& product_;
  const ProductShape& shape_;
  TensorMemory& memory_;
  u32 lane_;
  int first_row_, first_column_ = 0, columns_ = 0;
  float a_[kMaxDepth * kTileRows], sums_[kMaxColumns * kTileRows];
  float a_scales_[kTileRows][kMaxScales], b_scales_[kMaxColumns][kMaxScales];
  std::bitset<kMaxDepth> present_[kTileRows];
  u32 undefined_rows_ = 0;
  std::bitset<kMaxColumns> undefined_columns_;
};

}  // namespace

void Product::compute(Warp& warp) const {
  Scratch& scratch = warp.cluster.attachments.get<Scratch>();
  for (int i = 0; i < shape.blocks; ++i) scratch.b[i].read(b, *blocks[i], shape.k);
  for (int i = 0; i < shape.blocks; ++i) {
    if (a.rows) scratch.a.read(a, *blocks[i], shape.k >> shape.sparse);
    for (u32 lane = d.lane; lane < kTensorLanes; lane += kTileRows << shape.skips_lanes()) {
      int first_row = shape.skips_lanes() ? lane / 32 * kTileRows : lane % shape.rows_per_block();
      u32 disabled_rows = (disabled[i] >> lane & lane_range(0, kTileRows)).to_ulong();
      Tile tile(warp, *this, TensorMemory::of(*blocks[i]), lane, first_row);
      tile.load_a(scratch.a);
      if (shape.folds_columns()) tile.accumulate(scratch.b[lane / 64], scratch.scaled_b, 0, b.rows, disabled_rows);
      else
        for (int half = 0; half < shape.blocks; ++half)
          tile.accumulate(scratch.b[half], scratch.scaled_b, half * b.rows, b.rows, disabled_rows);
    }
  }
}

}  // namespace sim
