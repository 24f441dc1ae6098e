#include "sim/instructions/reals.h"

#include <cfenv>

namespace sim {
namespace {

struct Format {
  int exponent_bits, mantissa_bits;
  u32 largest;  // Magnitudes above this are infinity, if the format has it, and then NaN.
  bool has_infinity;
  int padding = 0;  // Unused low bits.

  int width() const { return exponent_bits + mantissa_bits; }
  int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
};

constexpr Format format_of(Type type) {
  switch (type) {
    case Type::f16: return {5, 10, 0x7BFF, true};
    case Type::bf16: return {8, 7, 0x7F7F, true};
    case Type::tf32: return {8, 10, 0x3FBFF, true, 13};
    case Type::e5m2: return {5, 2, 0x7B, true};
    case Type::e4m3: return {4, 3, 0x7E, false};
    case Type::e3m2: return {3, 2, 0x1F, false};
    case Type::e2m3: return {2, 3, 0x1F, false};
    case Type::e2m1: return {2, 1, 0x7, false};
    default: return {8, 23, 0x7F7FFFFF, true};
  }
}

double power_of_two(int exponent) { return std::bit_cast<double>(u64(exponent + 1023) << 52); }

u64 exponent_only_bits(double value, Rounding rounding, bool finite) {
  if (std::isnan(value)) return 0xFF;
  double magnitude = std::clamp(std::abs(value), 0x1p-127, 0x1p128);
  int exponent = std::ilogb(magnitude);
  exponent += rounding == Rounding::up && magnitude != power_of_two(exponent);
  return std::min(exponent + 127, finite ? 0xFE : 0xFF);
}

}  // namespace

double real_value(u64 bits, Type type) {
  if (type == Type::f64) return std::bit_cast<double>(bits);
  if (type == Type::f32) return std::bit_cast<float>(u32(bits));
  if (type == Type::ue8m0) return u8(bits) == 0xFF ? NAN : power_of_two(u8(bits) - 127);
  Format format = format_of(type);
  bits >>= format.padding;
  u32 magnitude = bits & low_bits(format.width()), exponent = magnitude >> format.mantissa_bits;
  u32 significand = (magnitude & low_bits(format.mantissa_bits)) | u32(exponent > 0) << format.mantissa_bits;
  double value =
      significand * power_of_two(std::max<int>(exponent, 1) - 1 + format.min_exponent() - format.mantissa_bits);
  if (magnitude > format.largest) value = format.has_infinity && magnitude == format.largest + 1 ? INFINITY : NAN;
  return bits >> format.width() & 1 ? -value : value;
}

u64 real_bits(double value, Type type, Rounding rounding, bool finite) {
  if (type == Type::f64) return std::bit_cast<u64>(value);
  if (type == Type::ue8m0) return exponent_only_bits(value, rounding, finite);
  Format format = format_of(type);
  if (std::isnan(value)) return low_bits(format.width()) << format.padding;
  u64 raw = std::bit_cast<u64>(value), negative = raw >> 63, biased = bit_field(raw, 52, 11);
  u64 significand = (raw & low_bits(52)) | u64(biased > 0) << 52;
  int exponent = int(biased) - 1023, kept_exponent = std::max(exponent, format.min_exponent());
  int dropped = std::min(52 - format.mantissa_bits + kept_exponent - exponent, 60);
  u64 kept = significand >> dropped, rest = significand & low_bits(dropped), half = u64{1} << (dropped - 1);
  bool outward = rounding == (negative ? Rounding::down : Rounding::up);
  bool to_nearest = rounding == Rounding::nearest || rounding == Rounding::away;
  kept += to_nearest ? rest > half || (rest == half && (rounding == Rounding::away || kept & 1)) : outward && rest;
  u64 magnitude = (u64(kept_exponent - format.min_exponent()) << format.mantissa_bits) + kept;
  if (magnitude > format.largest)
    magnitude = format.largest + (format.has_infinity && !finite && (to_nearest || outward || std::isinf(value)));
  return (negative << format.width() | magnitude) << format.padding;
}

double flush_subnormal(double value, Type type) {
  double smallest = type == Type::f64 ? 0x1p-1022 : power_of_two(format_of(type).min_exponent());
  return std::abs(value) < smallest ? std::copysign(0.0, value) : value;
}

double with_rounding(Rounding rounding, double (*f)(double, double, double), double a, double b, double c) {
  if (rounding == Rounding::nearest) return f(a, b, c);
  auto volatile opaque = f;  // Keeps the arithmetic between the two changes of mode.
  std::fesetround(rounding == Rounding::zero ? FE_TOWARDZERO : rounding == Rounding::down ? FE_DOWNWARD : FE_UPWARD);
  double result = opaque(a, b, c);
  std::fesetround(FE_TONEAREST);
  return result;
}

double fused_multiply_add(double a, double b, double c, Type type, Rounding rounding) {
  if (type == Type::f64)
    return with_rounding(rounding, [](double x, double y, double z) { return std::fma(x, y, z); }, a, b, c);
  double product = a * b, sum = product + c;  // The product is exact, and Knuth's two-sum gives the sum's error.
  if (sum == 0 && rounding == Rounding::down) return -(-product - c);
  double part = sum - product, error = (product - (sum - part)) + (c - part);
  if (!std::isfinite(sum) || error == 0 || std::bit_cast<u64>(sum) & 1) return sum;
  return std::nextafter(sum, error > 0 ? INFINITY : -INFINITY);
}

}  // namespace sim
