#include "sim/instructions/memory_values.h"

#include "sim/instructions/reals.h"

namespace sim {
namespace {

u64 read_word(const u8* bytes, int size) {
  auto as = [&](auto word) -> u64 { return std::memcpy(&word, bytes, sizeof word), word; };
  return size == 4 ? as(u32{}) : size == 2 ? as(u16{}) : size == 1 ? as(u8{}) : as(u64{});
}

void write_word(u8* bytes, int size, u64 value) {
  auto as = [&](auto word) { std::memcpy(bytes, &word, sizeof word); };
  size == 4 ? as(u32(value)) : size == 2 ? as(u16(value)) : size == 1 ? as(u8(value)) : as(value);
}

Values checked(Decoder& d, Values values) {
  d.require(bits_of(values.type) >= 8 && values.bytes() <= kMaxAccessBytes, "memory cannot be accessed at this width");
  return values;
}

u64 combine(Reduction::Op op, Type type, u64 old, u64 operand, bool global) {
  if (is_real(type) && op <= Reduction::max) {
    double a = real_value(old, type), b = real_value(operand, type);
    if (op != Reduction::add) return real_bits(extreme_of(a, b, op == Reduction::max), type);
    if (global && type == Type::f64 && (a != a || b != b)) return b != b ? operand : old;
    if (global && type == Type::f32)
      return real_bits(flush_subnormal(flush_subnormal(a, type) + flush_subnormal(b, type), type), type);
    return real_bits(fused_multiply_add(a, 1, b, type, Rounding::nearest), type);
  }
  bool less = is_signed(type) ? s64(extend(old, type)) < s64(extend(operand, type)) : old < operand;
  switch (op) {
    case Reduction::add: return old + operand;
    case Reduction::min: return less ? old : operand;
    case Reduction::max: return less ? operand : old;
    case Reduction::inc: return less ? old + 1 : 0;
    case Reduction::dec: return old == 0 || old > operand ? operand : old - 1;
    case Reduction::bit_and: return old & operand;
    case Reduction::bit_or: return old | operand;
    default: return old ^ operand;
  }
}

struct LastStrongReads {
  std::unordered_map<const Instruction*, u64> hashes;
};

}  // namespace

void Values::to_bytes(const Warp& warp, int lane, u8* bytes) const {
  int size = bytes_of(type);
  for (Operand reg : registers) {
    if (size == 16) write_word(bytes + 8, 8, warp.get(reg.half(1), lane));
    write_word(bytes, size, warp.get(reg, lane));
    bytes += size;
  }
}

void Values::from_bytes(Warp& warp, int lane, const u8* bytes) const {
  int size = bytes_of(type);
  for (Operand reg : registers) {
    if (size == 16) warp.set(reg.half(1), lane, read_word(bytes + 8, 8));
    warp.set(reg, lane, extend(read_word(bytes, size), type));
    bytes += size;
  }
}

void Values::mark_loaded(Warp& warp, Mask lanes, const Place* places) const {
  int size = bytes_of(type);
  for (size_t i = 0; warp.observer && i < registers.size(); ++i) {
    Mask undefined = 0;
    for (int lane : Lanes{lanes}) undefined |= Mask((places[lane] + i * size).is_undefined(size)) << lane;
    warp.undefined.assign(registers[i].slot, lanes, undefined, warp.instruction);
  }
}

void Values::mark_stored(Warp& warp, Mask lanes, const Place* places) const {
  if (!warp.observer) return;
  for (int lane : Lanes{lanes}) places[lane].set_undefined(bytes(), false);
  int size = bytes_of(type);
  for (size_t i = 0; i < registers.size(); ++i) {
    UndefinedValues::Mark mark = warp.undefined.of(registers[i]);
    for (int lane : Lanes{mark.lanes & lanes}) {
      const Memory& memory = *places[lane].memory;
      if (memory.space == Space::global) UndefinedValues::report(warp, mark.origin, "reaches " + memory.name);
      else (places[lane] + i * size).set_undefined(size, true);
    }
  }
}

Values decode_loaded_values(Decoder& d, size_t index) {
  Type type = d.type();
  d.instruction.flow = Flow::manual;
  return checked(d, {type, d.dests(index, type, d.vector_width())});
}

Values decode_stored_values(Decoder& d, size_t index) {
  Type type = d.type();
  d.instruction.flow = Flow::manual;
  return checked(d, {type, d.sources(index, type, d.vector_width())});
}

void note_strong_read(Warp& warp, Mask lanes, const Place* places, u32 bytes) {
  u64 hash = lanes;
  for (int lane : Lanes{lanes})
    hash = (hash * 31 + reinterpret_cast<uintptr_t>(places[lane].data())) * 0x9E3779B97F4A7C15 +
           read_word(places[lane].data(), std::min(bytes, 8u));
  if (std::exchange(warp.attachments.get<LastStrongReads>().hashes[warp.instruction], hash) != hash) return;
  warp.poll_failed(lanes, Wait::memory, [place = places[first_lane(lanes)], bytes] {
    return cat("in a loop for ", describe(place, bytes), " to change from ",
               read_word(place.data(), std::min(bytes, 8u)));
  });
}

void Reduction::apply(Place place, const u8* operand, u64 bytes, const u8* expected) const {
  u8* data = place.data();
  if (op == exchange || op == compare_and_swap) {
    if (!expected || !std::memcmp(data, expected, bytes)) std::memcpy(data, operand, bytes);
    return;
  }
  Type element = element_of(type);
  int size = std::min(bytes_of(element), 8);
  bool global = place.memory->space == Space::global;
  for (u64 at = 0; at + size <= bytes; at += size)
    write_word(data + at, size,
               combine(op, element, read_word(data + at, size), read_word(operand + at, size), global));
}

}  // namespace sim
