// Moves between tensor memory and registers (PTX ISA 9.7.16.2.3 and 9.7.16.8).
// A load fills its registers at once, since register dependencies are respected (9.7.16.6.4.5), but its read of tensor
// memory counts as going on until it is waited for. A store happens as late as it can.
#include "sim/instructions/reals.h"
#include "sim/units/tcgen05_memory.h"

namespace sim {
namespace {

struct Cell {
  u32 lane, column;
};

struct FragmentShape {
  u32 lanes, registers, columns;  // The last two are for .x1.
  Cell (*cell)(u32 thread, u32 reg);
};

// In the order in which Fragment names them. The upper 16 threads of the last shape go to columns of their own.
constexpr FragmentShape kShapes[] = {
    {32, 1, 1, [](u32 t, u32 r) { return Cell{t, r}; }},
    {16, 1, 2, [](u32 t, u32 r) { return Cell{t / 4 + t % 2 * 8, r * 2 + t / 2 % 2}; }},
    {16, 2, 4, [](u32 t, u32 r) { return Cell{t / 4 + r % 2 * 8, r / 2 * 4 + t % 4}; }},
    {16, 4, 8, [](u32 t, u32 r) { return Cell{t / 4 + r / 2 % 2 * 8, r / 4 * 8 + t % 4 * 2 + r % 2}; }},
    {16, 1, 1, [](u32 t, u32 r) { return Cell{t % 16, r}; }},
};

// The cells that the registers of one instruction stand for.
class Fragment {
 public:
  explicit Fragment(Decoder& d, const char* packing) {
    require_tcgen05(d);
    d.converge();
    int shape = d.required_choice({"32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"});
    u32 repeats = 1 << d.required_choice({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"});
    shape_ = kShapes[shape], split = shape == 4, rows_are_threads = shape == 0 || split, packed = d.flag(packing);
    registers = shape_.registers * repeats, columns_ = shape_.columns * repeats << packed;
    d.require(registers <= 128, "this shape cannot be repeated so often");
    d.instruction.flow = Flow::manual;
  }

  void decode_address(Decoder& d, size_t index) {
    address_ = d.address(index, Space::generic);
    if (split) split_offset_ = d.immediate(index + 1);
    d.require(split_offset_ < kTensorColumns, "the second half lies outside tensor memory");
    for (u32 reg = 0; reg < registers; ++reg)
      for (u32 thread = 0; thread < kLanes; ++thread) {
        Cell cell = shape_.cell(thread, reg);
        offsets.push_back(((cell.column << packed) + thread / 16 * split_offset_) * kTensorLanes + cell.lane);
      }
  }

  // Checks and announces the access, and returns its first cell.
  TensorAddress touch(Warp& warp, Mask lanes, TensorAccess access) const {
    TensorAddress at(warp_wide_value(warp, lanes, address_.base) + address_.offset);
    u32 own = warp.index % 4 * 32;
    if (at.lane < 32 && own && warp.cluster.grid.shape.is_from_mosaic) {
      warp.note(Kind::tmem_misuse, nullptr, [&] {
        return cat(warp.opcode(), " leaves the warp's first lane out of its address, and the ISA asks for it there.");
      });
      at.lane += own;
    }
    if (at.lane < own || at.lane + shape_.lanes > own + 32)
      warp.fault(Kind::tmem_misuse,
                 cat(warp.opcode(), " by ", warp.name(), " uses lanes ", at.lane, "..", at.lane + shape_.lanes - 1,
                     " of tensor memory, but that warp reaches only lanes ", own, "..", own + 31,
                     ". Put 32 * (warp % 4) in the upper half of the address."));
    access.lanes = lane_range(at.lane, shape_.lanes);
    TensorMemory& memory = TensorMemory::of(warp.block);
    // Halves that overlap are one access, which does not conflict with itself.
    bool apart = split_offset_ > columns_;
    memory.touch(warp, access, at.column, columns_ + (apart ? 0 : split_offset_));
    if (apart) memory.touch(warp, access, at.column + split_offset_, columns_);
    return at;
  }

  u32 registers;
  bool split, rows_are_threads, packed;
  std::vector<u32> offsets;  // [register][thread], in cells.

 private:
  FragmentShape shape_;
  u32 columns_;
  u64 split_offset_ = 0;
  Address address_;
};

// The minimum or maximum of the registers that each thread has loaded.
struct LoadReduction {
  explicit LoadReduction(Decoder& d)
      : is_max(d.required_choice({"min", "max"})), absolute(d.flag("abs")), keeps_nan(d.flag("NaN")),
        type(d.type({Type::f32, Type::u32, Type::s32})), out(d.dest(1, type)) {
    d.require(d.architecture() > 100, "tcgen05.ld.red needs the target sm_103a");
    d.require(type == Type::f32 || !(absolute || keeps_nan), ".abs and .NaN go with .f32");
  }

  void apply(Warp& warp, std::span<const Operand> registers) const {
    for (int lane = 0; lane < kLanes; ++lane) {
      double extreme = NAN;
      bool any_nan = false;
      for (Operand reg : registers) {
        double value = is_real(type) ? real_value(warp.get(reg, lane), type) : s64(extend(warp.get(reg, lane), type));
        any_nan |= std::isnan(value);
        extreme = extreme_of(extreme, absolute ? std::abs(value) : value, is_max);
      }
      warp.set(out, lane, is_real(type) ? real_bits(keeps_nan && any_nan ? NAN : extreme, type) : s64(extreme));
    }
  }

  bool is_max, absolute, keeps_nan;
  Type type;
  Operand out;
};

void decode_load(Decoder& d) {
  Fragment fragment(d, "pack::16b");
  std::optional<LoadReduction> reduction;
  if (d.flag("red")) reduction.emplace(d);
  else d.type({Type::b32});
  d.require(!reduction || (fragment.rows_are_threads && !fragment.packed && fragment.registers > 1),
            ".red takes the shapes .32x32b and .16x32bx2, with at least .x2 and no packing");
  std::vector<Operand> registers = d.dests(0, Type::b32, fragment.registers);
  fragment.decode_address(d, reduction ? 2 : 1);
  d.run([=](Warp& warp, Mask lanes) {
    TensorTransfers& transfers = TensorTransfers::of(warp);
    TensorAddress at =
        fragment.touch(warp, lanes, {TensorAccess::load, false, {}, &transfers.loads, ++transfers.last_load});
    TensorMemory& memory = TensorMemory::of(warp.block);
    const u32 *cells = memory.cells(at.column, at.lane), *offset = fragment.offsets.data();
    const u8* unwritten = memory.undefined(at.column, at.lane);
    Mask any_undefined = 0;
    for (Operand reg : registers) {
      warp.undefined.assign(reg.slot, lanes, 0, nullptr);
      for (int lane = 0; lane < kLanes; ++lane, ++offset) {
        u32 low = *offset, high = low + kTensorLanes;
        warp.set(reg, lane, fragment.packed ? u16(cells[low]) | cells[high] << 16 : cells[low]);
        u8 bytes = fragment.packed ? (unwritten[low] & 3) | (unwritten[high] & 3) << 2 : unwritten[low];
        if (bytes) warp.undefined.assign_bytes(reg, lane, bytes, warp.instruction), any_undefined |= lane_bit(lane);
      }
    }
    if (!reduction) return;
    reduction->apply(warp, registers);
    warp.undefined.assign(reduction->out.slot, lanes, any_undefined, warp.instruction);
  });
}

void decode_store(Decoder& d) {
  Fragment decoded(d, "unpack::16b");
  d.type({Type::b32});
  decoded.decode_address(d, 0);
  std::vector<Operand> registers = d.sources(decoded.split ? 2 : 1, Type::b32, decoded.registers);
  d.run([=, fragment = std::move(decoded)](Warp& warp, Mask lanes) {
    GroupQueue& queue = TensorTransfers::of(warp).queue;
    TensorAddress at = fragment.touch(warp, lanes, {TensorAccess::store, true, {}, &queue.timeline, queue.next_tick()});
    std::vector<u32> words;
    std::vector<u8> undefined(registers.size() * kLanes);
    for (Operand reg : registers) {
      for (int lane : Lanes{warp.undefined.of(reg).touched()})
        undefined[words.size() + lane] = warp.undefined.bytes(reg, lane);
      for (int lane = 0; lane < kLanes; ++lane) words.push_back(warp.get(reg, lane));
    }
    queue.push(warp, lanes, [=, &warp, &fragment](Mask) {
      TensorMemory& memory = TensorMemory::of(warp.block);
      for (size_t i = 0; i < words.size(); ++i)
        for (int half = 0; half <= fragment.packed; ++half) {
          u32 offset = fragment.offsets[i] + half * kTensorLanes;
          memory.cells(at.column, at.lane)[offset] = fragment.packed ? u16(words[i] >> 16 * half) : words[i];
          memory.undefined(at.column, at.lane)[offset] = fragment.packed ? undefined[i] >> 2 * half & 3 : undefined[i];
        }
    });
  });
}

const Opcodes kOpcodes = {{"tcgen05.ld", decode_load}, {"tcgen05.st", decode_store}};

}  // namespace
}  // namespace sim
