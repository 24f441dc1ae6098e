// Issues Blackwell's matrix multiply, dense or sparse (PTX ISA 9.7.16.10.9.1 and 9.7.16.10.9.2).
#include "sim/units/tcgen05_product.h"

namespace sim {
namespace {

// The number of scales for each row, and for each column.
int decode_scaling(Decoder& d, ProductKind kind) {
  if (kind < ProductKind::mxf8f6f4) return 0;
  d.required_choice({"block_scale"});
  int usual = kind == ProductKind::mxf8f6f4 ? 1 : 2;
  int named = d.choice({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X", "block16", "block32"});
  int count = std::array{usual, 1, 2, 4, 4, usual}[named + 1];
  d.require(kind == ProductKind::mxf4nvf4 ? named > 0 : count == usual, "this .kind takes another scale vector size");
  return count;
}

class TensorMultiply {
 public:
  explicit TensorMultiply(Decoder& d) : group_(d) {
    if (d.has("ws")) d.fail("the simulator lacks the weight-stationary form, .ws");
    if (d.has("ashift")) d.fail("the simulator lacks .ashift");
    auto kind = ProductKind(d.required_choice(
        {"kind::f16", "kind::tf32", "kind::f8f6f4", "kind::i8", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"}));
    form_ = {kind, group_.size, d.flag("sp"), decode_scaling(d, kind)};
    // The collector is a cache that the hardware is free to ignore.
    d.choice({"collector::a::fill", "collector::a::use", "collector::a::lastuse", "collector::a::discard"});
    size_t next = 0;
    auto address = [&] { return d.address(next++, Space::generic); };
    d_ = address();
    if (d.term(next).kind == ptx::Term::Kind::address) a_ = address();
    else a_descriptor_ = d.steering(next++, Type::b64);
    b_descriptor_ = d.steering(next++, Type::b64);
    if (form_.sparse) metadata_ = address();
    descriptor_ = d.steering(next++, Type::b32);
    if (form_.scales_per_row) a_scales_ = address(), b_scales_ = address();
    else if (d.term(next).kind == ptx::Term::Kind::vector) disabled_ = d.sources(next++, Type::b32, 4 * group_.size);
    accumulates_ = d.steering(next++, Type::pred);
    u64 shift = next < d.operand_count() && kind <= ProductKind::tf32 ? d.immediate(next) : 0;
    d.require(shift < 16, "scale-input-d goes from 0 to 15");
    input_factor_ = 1.0f / (1 << shift);
  }

  void operator()(Warp& warp, Mask lanes) const {
    for (int lane : Lanes{lanes}) {
      Product product = read_operands(warp, lane);
      TensorPipeline& pipeline = TensorPipeline::of(warp, lane);
      pipeline.last_multiply = ++pipeline.tick;
      for (size_t i = 0; i < product.blocks.size(); ++i) announce(warp, lane, pipeline, product, i);
      pipeline.post(warp, [&warp, product = std::move(product)] { product.compute(warp); });
    }
  }

 private:
  static SharedOperand shared_operand(Warp& warp, u64 descriptor, ElementFormat format, int rows, bool transposed,
                                      int depth_bytes) {
    bool wide_atoms = checked_matrix_descriptor(warp, descriptor) >> 61 == 1;
    if (transposed && wide_atoms != (format.type == Type::tf32))
      warp.fault(Kind::invalid_operand,
                 cat(warp.opcode(), " cannot transpose the matrix of descriptor ", Hex{descriptor},
                     ": tf32, and no other type, takes the 128-byte swizzle with 32-byte atoms for that."));
    return {warp, descriptor, format, 0, rows, transposed, depth_bytes};
  }

  Product read_operands(Warp& warp, int lane) const {
    Product product{ProductShape(warp, form_, warp.get(descriptor_, lane)), group_.blocks(warp)};
    const ProductShape& shape = product.shape;
    auto at = [&](const Address& address) { return TensorAddress(warp.address_of(address, lane)); };
    product.d = at(d_);
    auto column_of = [&](const Address& address, const char* name) {
      if (u32 first = at(address).lane; first != product.d.lane || (first && (first != 16 || !shape.skips_lanes())))
        warp.fault(
            Kind::tmem_misuse,
            cat(warp.opcode(), " is given ", name, " at lane ", first, " of tensor memory. Start ",
                shape.skips_lanes() ? "D, A and the metadata all at lane 0 or all at lane 16." : "it at lane 0."));
      return at(address).column;
    };
    column_of(d_, "D");
    if (a_descriptor_)
      product.a =
          shared_operand(warp, warp.get(a_descriptor_, lane), shape.a, shape.rows_per_block(), shape.a_transposed, 32);
    else product.a_column = column_of(a_, "A");
    if (!a_descriptor_ && shape.a_transposed)
      warp.fault(Kind::invalid_operand, cat(warp.opcode(), " cannot transpose an A that is in tensor memory."));
    product.b = shared_operand(warp, warp.get(b_descriptor_, lane), shape.b, shape.n / shape.blocks, shape.b_transposed,
                               32 << shape.sparse);
    if (shape.sparse) product.metadata_column = column_of(metadata_, "the metadata") + shape.sparsity_selector;
    // All lanes hold scales, and CUTLASS leaves other bits in that half of the address.
    if (shape.scales_per_row)
      product.a_scale_column = at(a_scales_).column, product.b_scale_column = at(b_scales_).column;
    for (size_t i = 0; i < disabled_.size(); ++i)
      product.disabled[i / 4] |= TensorLanes(u32(warp.get(disabled_[i], lane))) << i % 4 * 32;
    product.accumulates = has_lane(warp.predicate(accumulates_), lane);
    product.input_factor = input_factor_;
    return product;
  }

  static void announce(Warp& warp, int lane, TensorPipeline& pipeline, const Product& product, int index) {
    const ProductShape& shape = product.shape;
    Block& block = *product.blocks[index];
    for (const SharedOperand* operand : {&product.a, &product.b})
      operand->announce(warp, lane_bit(lane), pipeline.shared_read(), block.shared);
    TensorLanes used;
    for (u32 first = product.d.lane; first < kTensorLanes; first += 16 << shape.skips_lanes())
      used |= lane_range(first, 16);
    TensorMemory& memory = TensorMemory::of(block);
    auto read = [&](TensorLanes lanes, u32 column, u32 count) {
      memory.touch(warp, pipeline.access(TensorAccess::multiply, false, lanes), column, count);
    };
    if (!product.a.rows) read(used, product.a_column, 8);
    if (shape.sparse) read(used, product.metadata_column, shape.metadata_columns());
    if (shape.scales_per_row) {
      read(used, product.a_scale_column, shape.rows_per_block() / 32);
      read(used, product.b_scale_column, round_up(shape.accumulator_columns(), 32) / 32);
    }
    u64 accumulator = u64(shape.m << 16 | shape.n) << 32 | product.d.lane << 16 | product.d.column;
    memory.touch(warp, pipeline.access(TensorAccess::multiply, true, used & ~product.disabled[index], accumulator),
                 product.d.column, shape.accumulator_columns());
  }

  BlockGroup group_;
  ProductForm form_;
  Address d_, a_, metadata_, a_scales_, b_scales_;
  Operand a_descriptor_, b_descriptor_, descriptor_, accumulates_;
  std::vector<Operand> disabled_;
  float input_factor_;
};

void decode_multiply(Decoder& d) { d.run(TensorMultiply(d)); }

const Opcodes kOpcodes = {{"tcgen05.mma", decode_multiply}};

}  // namespace
}  // namespace sim
