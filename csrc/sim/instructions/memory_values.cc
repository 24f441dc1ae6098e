#include "sim/instructions/memory_values.h"

namespace sim {
namespace {

Values checked(Decoder& d, Values values) {
  d.require(bits_of(values.type) >= 8 && values.bytes() <= kMaxAccessBytes, "memory cannot be accessed at this width");
  return values;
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

}  // namespace sim
