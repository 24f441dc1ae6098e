// One tcgen05.mma with its operands read, and its arithmetic (PTX ISA 9.7.16.10).
#pragma once

#include "sim/units/shared_operand.h"
#include "sim/units/tcgen05_memory.h"

namespace sim {

// In the order of the .kind qualifiers.
enum class ProductKind { f16, tf32, f8f6f4, i8, mxf8f6f4, mxf4, mxf4nvf4 };

// What the opcode says.
struct ProductForm {
  ProductKind kind;
  int blocks;
  bool sparse;
  int scales_per_row;  // 0 without block scaling.
};

// What the instruction descriptor adds (9.7.16.4.2).
struct ProductShape : ProductForm {
  // Faults if the descriptor does not go with the form.
  ProductShape(Warp& warp, ProductForm form, u32 descriptor);

  int rows_per_block() const { return m / blocks; }
  // The layouts of 9.7.16.10.5. With 64 rows in a block, either the upper 64 lanes hold the upper half of N (layout B),
  // or half of each warp's lanes stay unused (C and F).
  bool folds_columns() const { return rows_per_block() == 64 && blocks == 2 && !sparse; }
  bool skips_lanes() const { return rows_per_block() == 64 && !folds_columns(); }
  int accumulator_columns() const { return n >> folds_columns(); }
  int metadata_columns() const { return kind <= ProductKind::tf32 ? 1 : 2; }

  int m, n, k;
  ElementFormat a, b;
  Type accumulator = Type::f32, scale = Type::ue8m0;
  bool negated, saturates = false, a_transposed, b_transposed;
  u32 sparsity_selector = 0, a_scale_byte = 0, b_scale_byte = 0;
};

struct Product {
  // Updates the accumulator of each block.
  void compute(Warp& warp) const;

  ProductShape shape;
  std::vector<Block*> blocks = {};
  SharedOperand a = {}, b = {};  // `a` is empty if A is in tensor memory.
  TensorAddress d = {};
  u32 a_column = 0, metadata_column = 0, a_scale_column = 0, b_scale_column = 0;
  std::array<TensorLanes, 2> disabled = {};
  bool accumulates = false;
  float input_factor = 1;
};

}  // namespace sim
