// The instruction descriptor of tcgen05.mma (PTX ISA 9.7.16.4.2), and the shapes that it may give (9.7.16.2.1).
#include "sim/units/tcgen05_product.h"

namespace sim {
namespace {

std::optional<ElementFormat> element_format(ProductKind kind, u32 code) {
  using enum ProductKind;
  struct Entry {
    ProductKind kind;
    u32 code;
    ElementFormat format;
  };
  static constexpr Entry kFormats[] = {
      {f16, 0, {Type::f16}},        {f16, 1, {Type::bf16}},       {tf32, 2, {Type::tf32}},
      {f8f6f4, 0, {Type::e4m3}},    {f8f6f4, 1, {Type::e5m2}},    {f8f6f4, 3, {Type::e2m3, 6}},
      {f8f6f4, 4, {Type::e3m2, 6}}, {f8f6f4, 5, {Type::e2m1, 4}}, {i8, 0, {Type::u8}},
      {i8, 1, {Type::s8}},          {mxf4, 1, {Type::e2m1}}};
  kind = kind == mxf8f6f4 ? f8f6f4 : kind == mxf4nvf4 ? mxf4 : kind;
  for (const Entry& entry : kFormats)
    if (entry.kind == kind && entry.code == code) return entry.format;
  return std::nullopt;
}

bool is_valid_accumulator(const ProductShape& shape, u32 code) {
  if (shape.kind == ProductKind::i8) return code == 2;
  bool halves = shape.kind == ProductKind::f8f6f4 || (shape.a.type == Type::f16 && shape.b.type == Type::f16);
  return code == 1 || (code == 0 && halves);
}

bool is_valid_m(const ProductShape& shape) {
  bool needs_all_lanes = shape.scales_per_row && (shape.blocks == 1 || shape.sparse);
  return shape.m == 128 * shape.blocks || (shape.m == 64 * shape.blocks && !needs_all_lanes);
}

int step_of_n(const ProductShape& shape) {
  bool coarse = (shape.b_transposed && shape.b.per_chunk() == 16) ||
                (shape.kind == ProductKind::i8 && (shape.blocks == 2 || shape.n > 32));
  return (coarse ? 16 : 8) * shape.blocks;
}

}  // namespace

ProductShape::ProductShape(Warp& warp, ProductForm form, u32 descriptor) : ProductForm(form) {
  auto field = [&](int first, int count) { return u32(bit_field(descriptor, first, count)); };
  auto require = [&](bool condition, const auto&... problem) {
    if (!condition)
      warp.fault(Kind::invalid_operand,
                 cat(warp.opcode(), " cannot use the instruction descriptor ", Hex{descriptor}, ": ", problem..., "."));
  };
  require(field(2, 1) == sparse, "bit 2 must be set for tcgen05.mma.sp, and only for that");
  std::optional<ElementFormat> a_format = element_format(kind, field(7, 3)),
                               b_format = element_format(kind, field(10, 3));
  require(a_format && b_format, "this .kind lacks the type of A or of B");
  a = *a_format, b = *b_format;
  negated = field(13, 1) != field(14, 1), a_transposed = field(15, 1), b_transposed = field(16, 1);
  m = field(24, 5) << 4, n = field(17, 6) << 3, k = 2 * a.per_chunk() << sparse;
  require(kind != ProductKind::i8 || !field(13, 2), "integers cannot be negated");
  require(kind < ProductKind::mxf4 || !field(15, 2), "packed 4-bit matrices cannot be transposed");
  if (scales_per_row) {
    b_scale_byte = field(4, 2), a_scale_byte = field(29, 2), scale = field(23, 1) ? Type::ue8m0 : Type::e4m3;
    require(!field(31, 1), "the simulator lacks K = 96");
    require(scale == Type::ue8m0 || scales_per_row == 4, "ue4m3 scales need .kind::mxf4nvf4 and .block16");
    require((a_scale_byte | b_scale_byte) % scales_per_row == 0, "scale factor IDs must be multiples of ",
            scales_per_row);
  } else {
    require(is_valid_accumulator(*this, field(4, 2)), "the type of D does not go with those of A and B");
    accumulator = std::array{Type::f16, Type::f32, Type::s32}[field(4, 2)];
    saturates = field(3, 1), sparsity_selector = sparse ? field(0, 2) : 0;
    require(!sparsity_selector || metadata_columns() == 1, "the sparsity selector must be 0 for 8-bit types");
  }
  require(is_valid_m(*this), "this form lacks M = ", m);
  require(n && n <= 256 && n % step_of_n(*this) == 0, "N is ", n, ", not a multiple of ", step_of_n(*this),
          " up to 256");
}

}  // namespace sim
