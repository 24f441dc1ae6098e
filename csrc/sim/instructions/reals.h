// Floating-point formats and rounding (PTX ISA 5.2.3 and 6.5.2). Values travel as doubles, which hold them all exactly.
#pragma once

#include "sim/ptx/types.h"

namespace sim {

// In the order of the qualifiers .rn, .rz, .rm, .rp, .rna.
enum class Rounding : u8 { nearest, zero, down, up, away };

// `type` is not packed. Bits above its width are ignored.
double real_value(u64 bits, Type type);
// Rounds once. With `finite`, overflow and infinity give the largest finite value. NaN becomes the canonical one.
u64 real_bits(double value, Type type, Rounding rounding = Rounding::nearest, bool finite = false);

// Zero, with its sign, for a value that is subnormal in `type`.
double flush_subnormal(double value, Type type);
// a * b + c. Unless `type` is f64, it is rounded to odd, so that `real_bits` then rounds as if from the exact result.
double fused_multiply_add(double a, double b, double c, Type type, Rounding rounding);
// Calls `f` with the processor rounding that way.
double with_rounding(Rounding rounding, double (*f)(double, double, double), double a, double b = 0, double c = 0);

// NaN loses to a number, and -0 is less than +0.
inline double extreme_of(double a, double b, bool is_max) {
  if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
  return (a == b ? std::signbit(b) : a > b) == is_max ? a : b;
}

inline double clamp_to_unit(double value) { return value > 0 ? std::min(value, 1.0) : 0; }

}  // namespace sim
