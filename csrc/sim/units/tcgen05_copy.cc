// Copies from shared to tensor memory, and shifts within it (PTX ISA 9.7.16.9).
// In a pair, each block's own shared memory goes to its own tensor memory.
#include "sim/units/shared_operand.h"
#include "sim/units/tcgen05_memory.h"

namespace sim {
namespace {

struct CopyShape {
  int rows, chunks_per_row, copies;
  u32 (*lane)(u32 row, u32 copy);
};

CopyShape decode_shape(Decoder& d) {
  auto straight = [](u32 row, u32) { return row; };
  switch (d.required_choice({"128x256b", "128x128b", "4x256b", "32x128b", "64x128b"})) {
    case 0: return {128, 2, 1, straight};
    case 1: return {128, 1, 1, straight};
    case 2: return {4, 2, 1, [](u32 row, u32) { return 32 * row; }};
    case 3:
      return d.required_choice({"warpx4"}), CopyShape{32, 1, 4, [](u32 row, u32 copy) { return row + 32 * copy; }};
  }
  if (d.required_choice({"warpx2::01_23", "warpx2::02_13"}))
    return {64, 1, 2, [](u32 row, u32 copy) { return row + 64 * copy; }};
  return {64, 1, 2, [](u32 row, u32 copy) { return row / 32 * 64 + row % 32 + 32 * copy; }};
}

void copy_rows(Block& block, const SharedOperand& source, CopyShape shape, TensorAddress to) {
  TensorMemory& memory = TensorMemory::of(block);
  const ElementFormat& format = source.format;
  for (size_t i = 0; i < source.chunks.size(); ++i) {
    Place chunk{&block.shared, source.chunks[i]};
    u32 words[4], undefined = 0;
    if (format.padded_bits) format.decompress(chunk.data(), reinterpret_cast<u8*>(words));
    else std::memcpy(words, chunk.data(), kChunkBytes);
    for (int byte = 0; byte < kChunkBytes; ++byte)
      undefined |= (chunk + byte * format.data_bytes() / kChunkBytes).is_undefined(1) << byte;
    for (int copy = 0; copy < shape.copies; ++copy)
      for (u32 word = 0; word < 4; ++word) {
        u32 lane = to.lane + shape.lane(i / shape.chunks_per_row, copy);
        u32 column = to.column + i % shape.chunks_per_row * 4 + word;
        *memory.cells(column, lane) = words[word];
        *memory.undefined(column, lane) = bit_field(undefined, 4 * word, 4);
      }
  }
}

void decode_copy(Decoder& d) {
  BlockGroup group(d);
  CopyShape shape = decode_shape(d);
  ElementFormat format{Type::b8, d.flag("b8x16") ? 4 + 2 * d.required_choice({"b4x16_p64", "b6x16_p32"}) : 0};
  Address address = d.address(0, Space::generic);
  Operand descriptor = d.steering(1, Type::b64);
  bool four_rows = shape.rows == 4;
  TensorLanes written = four_rows ? TensorLanes() : ~TensorLanes();
  for (int row = 0; four_rows && row < shape.rows; ++row) written.set(shape.lane(row, 0));
  d.run([=](Warp& warp, Mask lanes) {
    for (int lane : Lanes{lanes}) {
      TensorAddress to(warp.address_of(address, lane));
      if (to.lane > (four_rows ? 31 : 0))
        warp.fault(Kind::tmem_misuse,
                   cat(warp.opcode(), " starts at lane ", to.lane,
                       " and runs past the 128 lanes of tensor memory. Clear the upper half of the address."));
      SharedOperand source(warp, checked_matrix_descriptor(warp, warp.get(descriptor, lane)), format, 0, shape.rows,
                           false, shape.chunks_per_row * kChunkBytes);
      TensorPipeline& pipeline = TensorPipeline::of(warp, lane);
      ++pipeline.tick;
      auto operation = four_rows ? TensorAccess::copy_four_rows : TensorAccess::copy;
      for (Block* block : group.blocks(warp)) {
        source.announce(warp, lane_bit(lane), pipeline.shared_read(), block->shared);
        TensorMemory::of(*block).touch(warp, pipeline.access(operation, true, written << to.lane), to.column,
                                       4 * shape.chunks_per_row);
        pipeline.post(warp, [=] { copy_rows(*block, source, shape, to); });
      }
    }
  });
}

// Of the 32 lanes at the address, each but the last takes the next one's 32 bytes.
void decode_shift(Decoder& d) {
  static constexpr u32 kColumns = 8;
  BlockGroup group(d);
  d.required_choice({"down"});
  d.run([=, address = d.address(0, Space::generic)](Warp& warp, Mask lanes) {
    for (int lane : Lanes{lanes}) {
      TensorAddress at(warp.address_of(address, lane));
      if (at.lane % 32 || at.lane >= kTensorLanes)
        warp.fault(Kind::tmem_misuse,
                   cat(warp.opcode(), " starts at lane ", at.lane, ". Give it lane 0, 32, 64 or 96."));
      TensorPipeline& pipeline = TensorPipeline::of(warp, lane);
      ++pipeline.tick;
      for (Block* block : group.blocks(warp)) {
        TensorMemory& memory = TensorMemory::of(*block);
        memory.touch(warp, pipeline.access(TensorAccess::shift, true, lane_range(at.lane, 32)), at.column, kColumns);
        pipeline.post(warp, [=, &memory] {
          for (u32 column = at.column; column < at.column + kColumns; ++column) {
            std::memmove(memory.cells(column, at.lane), memory.cells(column, at.lane + 1), 31 * sizeof(u32));
            std::memmove(memory.undefined(column, at.lane), memory.undefined(column, at.lane + 1), 31);
          }
        });
      }
    }
  });
}

const Opcodes kOpcodes = {{"tcgen05.cp", decode_copy}, {"tcgen05.shift", decode_shift}};

}  // namespace
}  // namespace sim
