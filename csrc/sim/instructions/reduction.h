// The arithmetic of atomics, and of copies that reduce (PTX ISA 9.7.13.5).
#pragma once

#include "sim/exec/decoder.h"

namespace sim {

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
