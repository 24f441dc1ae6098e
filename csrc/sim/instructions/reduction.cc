#include "sim/instructions/reduction.h"

#include "sim/instructions/reals.h"

namespace sim {
namespace {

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

}  // namespace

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
