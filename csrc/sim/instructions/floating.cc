// Floating-point arithmetic in every precision (PTX ISA 9.7.3 to 9.7.5).
// Approximate instructions give the correctly rounded result, which is within the error that the ISA allows them.
#include "sim/instructions/lanewise.h"
#include "sim/instructions/reals.h"

namespace sim {
namespace {

struct Mode {
  Type type, element;
  Type narrow;  // Of the leading sources, which mixed-precision instructions take in 16 bits.
  Rounding rounding;
  bool flush, saturate, relu;

  bool is_plain(Type wanted) const {
    return type == wanted && narrow == wanted && rounding == Rounding::nearest && !flush && !saturate && !relu;
  }
};

Mode decode_mode(Decoder& d) {
  Type type = d.type({Type::f16, Type::f16x2, Type::bf16, Type::bf16x2, Type::f32, Type::f32x2, Type::f64});
  Type narrow = type == Type::f32 && d.peek_type() ? d.type({Type::f16, Type::bf16}) : type;
  Rounding rounding = Rounding(std::max(d.choice({"rn", "rz", "rm", "rp"}), 0));
  return {type, element_of(type), narrow, rounding, d.flag("ftz"), d.flag("sat"), d.flag("relu")};
}

void each_real(Decoder& d, Mode mode, int arity, std::function<double(const double*)> f) {
  std::vector<Type> types(arity, mode.narrow);
  types.back() = mode.type;
  each_lane(d, mode.type, types, [=](const u64* in) {
    u64 result = 0;
    for (int shift = 0; shift < bits_of(mode.type); shift += bits_of(mode.element)) {
      double values[3];
      for (int i = 0; i < arity; ++i) {
        values[i] = real_value(in[i] >> shift, element_of(types[i]));
        if (mode.flush) values[i] = flush_subnormal(values[i], mode.element);
      }
      double value = f(values);
      if (mode.saturate) value = clamp_to_unit(value);
      if (mode.relu && value <= 0) value = 0;
      u64 bits = real_bits(value, mode.element, mode.rounding);
      if (mode.flush && flush_subnormal(real_value(bits, mode.element), mode.element) == 0)
        bits &= ~low_bits(bits_of(mode.element) - 1);
      result |= bits << shift;
    }
    return result;
  });
}

u32 canonical(float value) { return value == value ? std::bit_cast<u32>(value) : 0x7FFFFFFF; }

void decode_add(Decoder& d) {
  Mode mode = decode_mode(d);
  float sign = d.name() == "sub" ? -1 : 1;
  if (mode.is_plain(Type::f32)) return lanewise(d, [=](float a, float b) { return canonical(a + sign * b); });
  if (mode.is_plain(Type::f64)) return lanewise(d, [=](double a, double b) { return a + sign * b; });
  each_real(d, mode, 2,
            [=](const double* x) { return fused_multiply_add(x[1], sign, x[0], mode.element, mode.rounding); });
}

void decode_multiply(Decoder& d) {
  Mode mode = decode_mode(d);
  if (mode.is_plain(Type::f32)) return lanewise(d, [](float a, float b) { return canonical(a * b); });
  each_real(d, mode, 2, [=](const double* x) {
    return with_rounding(mode.rounding, [](double a, double b, double) { return a * b; }, x[0], x[1]);
  });
}

void decode_fused(Decoder& d) {
  Mode mode = decode_mode(d);
  if (mode.is_plain(Type::f32))
    return lanewise(d, [](float a, float b, float c) { return canonical(std::fma(a, b, c)); });
  each_real(d, mode, 3,
            [=](const double* x) { return fused_multiply_add(x[0], x[1], x[2], mode.element, mode.rounding); });
}

// A double has over twice a float's precision, so rounding a quotient or a root through it does no harm.
void decode_divide(Decoder& d) {
  bool approximate = d.choice({"approx", "full"}) == 0;
  Mode mode = decode_mode(d);
  each_real(d, mode, 2, [=](const double* x) {
    if (approximate && std::abs(x[1]) > 0x1p126) return x[0] * std::copysign(0.0, x[1]) * (x[1] == x[1]);
    return with_rounding(mode.rounding, [](double a, double b, double) { return a / b; }, x[0], x[1]);
  });
}

template <double (*F)(double)>
void decode_function(Decoder& d) {
  // These two work on the upper half of a double only.
  bool coarse = d.flag("approx") && d.has("ftz") && d.has("f64");
  Mode mode = decode_mode(d);
  each_real(d, mode, 1, [=](const double* x) {
    auto upper = [&](double v) { return std::bit_cast<double>(std::bit_cast<u64>(v) & ~low_bits(coarse ? 32 : 0)); };
    return upper(with_rounding(mode.rounding, [](double a, double, double) { return F(a); }, upper(x[0])));
  });
}

void decode_extreme(Decoder& d) {
  bool is_max = d.name() == "max", keeps_nan = d.flag("NaN"), xor_sign = d.flag("xorsign"), absolute = d.flag("abs");
  int arity = d.operand_count() == 4 ? 3 : 2;
  Mode mode = decode_mode(d);
  if (mode.is_plain(Type::f32) && arity == 2 && !absolute)
    return lanewise(d, [=](float a, float b) {
      return canonical(keeps_nan && (a != a || b != b) ? NAN : float(extreme_of(a, b, is_max)));
    });
  each_real(d, mode, arity, [=](const double* x) -> double {
    double result = NAN;
    for (int i = 0; i < arity; ++i) {
      if (keeps_nan && std::isnan(x[i])) return NAN;
      result = extreme_of(result, absolute ? std::abs(x[i]) : x[i], is_max);
    }
    return xor_sign && std::signbit(x[0]) != std::signbit(x[1]) ? -result : result;
  });
}

void decode_copy_sign(Decoder& d) {
  Type type = d.type({Type::f32, Type::f64});
  each_lane(d, type, {type, type}, [magnitude = low_bits(bits_of(type) - 1)](const u64* in) {
    return (in[0] & ~magnitude) | (in[1] & magnitude);
  });
}

double reciprocal(double x) { return 1 / x; }
double reciprocal_root(double x) { return 1 / std::sqrt(x); }
double negate(double x) { return -x; }

const Opcodes kOpcodes = {
    {"add", decode_add, on_reals},
    {"sub", decode_add, on_reals},
    {"mul", decode_multiply, on_reals},
    {"mad", decode_fused, on_reals},
    {"fma", decode_fused},
    {"div", decode_divide, on_reals},
    {"min", decode_extreme, on_reals},
    {"max", decode_extreme, on_reals},
    {"abs", decode_function<::fabs>, on_reals},
    {"neg", decode_function<negate>, on_reals},
    {"copysign", decode_copy_sign},
    {"rcp", decode_function<reciprocal>},
    {"sqrt", decode_function<::sqrt>},
    {"rsqrt", decode_function<reciprocal_root>},
    {"sin", decode_function<::sin>},
    {"cos", decode_function<::cos>},
    {"lg2", decode_function<::log2>},
    {"ex2", decode_function<::exp2>},
    {"tanh", decode_function<::tanh>},
};

}  // namespace
}  // namespace sim
