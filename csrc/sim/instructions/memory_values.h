// What loads, stores and atomics share: moving a lane's registers to and from bytes, and atomic arithmetic.
#pragma once

#include "sim/exec/decoder.h"

namespace sim {

constexpr int kMaxAccessBytes = 64;

// The registers of a scalar or vector access.
struct Values {
  Type type;
  std::vector<Operand> registers;

  u32 bytes() const { return registers.size() * bytes_of(type); }
  void to_bytes(const Warp& warp, int lane, u8* bytes) const;
  void from_bytes(Warp& warp, int lane, const u8* bytes) const;
  // Carry definedness between registers and memory. An undefined value that reaches global memory is a finding.
  void mark_loaded(Warp& warp, Mask lanes, const Place* places) const;
  void mark_stored(Warp& warp, Mask lanes, const Place* places) const;
};

// Both consume the vector and type qualifiers.
Values decode_loaded_values(Decoder& d, size_t index);
Values decode_stored_values(Decoder& d, size_t index);

// For strong reads: lanes that read the same values at the same places as last time are polling.
void note_strong_read(Warp& warp, Mask lanes, const Place* places, u32 bytes);

struct Reduction {
  enum Op { add, min, max, inc, dec, bit_and, bit_or, bit_xor, exchange, compare_and_swap };
  Op op;
  Type type;

  static Op decode_op(Decoder& d) {
    d.flag("noftz");
    return Op(d.required_choice({"add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas"}));
  }
  // Combines `bytes` of elements into memory. For compare_and_swap, `operand` is the new value.
  void apply(Place place, const u8* operand, u64 bytes, const u8* expected = nullptr) const;
};

}  // namespace sim
