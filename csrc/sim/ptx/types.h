// PTX's data types and state spaces (PTX ISA 5.1 and 5.2).
#pragma once

#include "sim/base.h"

namespace sim {

// name, bits, class, elements packed in those bits
// clang-format off
#define SIM_TYPES(X) \
  X(pred, 1, predicate, 1) \
  X(b1, 1, bits, 1) X(b8, 8, bits, 1) X(b16, 16, bits, 1) X(b32, 32, bits, 1) \
  X(b64, 64, bits, 1) X(b128, 128, bits, 1) \
  X(u2, 2, natural, 1) X(u4, 4, natural, 1) X(u8, 8, natural, 1) \
  X(u16, 16, natural, 1) X(u32, 32, natural, 1) X(u64, 64, natural, 1) X(u16x2, 32, natural, 2) \
  X(s2, 2, integer, 1) X(s4, 4, integer, 1) X(s8, 8, integer, 1) \
  X(s16, 16, integer, 1) X(s32, 32, integer, 1) X(s64, 64, integer, 1) X(s16x2, 32, integer, 2) \
  X(f16, 16, real, 1) X(f16x2, 32, real, 2) X(bf16, 16, real, 1) X(bf16x2, 32, real, 2) \
  X(tf32, 32, real, 1) X(f32, 32, real, 1) X(f32x2, 64, real, 2) X(f64, 64, real, 1) \
  X(e4m3, 8, real, 1) X(e4m3x2, 16, real, 2) X(e5m2, 8, real, 1) X(e5m2x2, 16, real, 2) \
  X(e2m3, 8, real, 1) X(e2m3x2, 16, real, 2) X(e3m2, 8, real, 1) X(e3m2x2, 16, real, 2) \
  X(e2m1, 4, real, 1) X(e2m1x2, 8, real, 2) X(ue8m0, 8, real, 1) X(ue8m0x2, 16, real, 2)
// clang-format on

// A packed type directly follows its element type, except for the 16-bit integers.
enum class Type : u8 {
#define X(name, ...) name,
  SIM_TYPES(X)
#undef X
};

enum class TypeClass : u8 { predicate, bits, natural, integer, real };

struct TypeInfo {
  std::string_view name;
  int bits;
  TypeClass kind;
  int count;
};

inline constexpr TypeInfo kTypes[] = {
#define X(name, bits, kind, count) {#name, bits, TypeClass::kind, count},
    SIM_TYPES(X)
#undef X
};

constexpr const TypeInfo& info(Type type) { return kTypes[int(type)]; }
constexpr int bits_of(Type type) { return info(type).bits; }
constexpr int bytes_of(Type type) { return (bits_of(type) + 7) / 8; }
constexpr bool is_real(Type type) { return info(type).kind == TypeClass::real; }
constexpr bool is_signed(Type type) { return info(type).kind == TypeClass::integer; }
constexpr bool is_packed(Type type) { return info(type).count > 1; }

constexpr Type element_of(Type type) {
  if (!is_packed(type)) return type;
  return type == Type::u16x2 ? Type::u16 : type == Type::s16x2 ? Type::s16 : Type(int(type) - 1);
}

// The value of the low bits of `raw`, read as an integer of that type.
constexpr u64 extend(u64 raw, Type type) {
  return is_signed(type) ? u64(sign_extend(raw, bits_of(type))) : raw & low_bits(bits_of(type));
}

// Holds any value of a signed or unsigned integer type.
using Wide = __int128;
constexpr Wide widen(u64 extended, Type type) { return is_signed(type) ? Wide(s64(extended)) : Wide(extended); }

constexpr s64 saturate_s32(s64 value) { return std::clamp<s64>(value, INT32_MIN, INT32_MAX); }

inline std::optional<Type> type_named(std::string_view name) {
  for (const TypeInfo& entry : kTypes)
    if (entry.name == name) return Type(&entry - kTypes);
  return std::nullopt;
}

enum class Space : u8 { generic, reg, global, shared, shared_cluster, local, param, constant };

}  // namespace sim
