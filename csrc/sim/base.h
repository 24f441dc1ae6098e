// Short integer names, lane masks and text helpers. Precompiled, with the standard headers that most files need.
#ifndef MGPU_SIM_BASE_H_
#define MGPU_SIM_BASE_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace sim {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s8 = std::int8_t;
using s16 = std::int16_t;
using s32 = std::int32_t;
using s64 = std::int64_t;

using Mask = u32;  // One bit for each lane of a warp.
constexpr int kLanes = 32;
constexpr Mask kAllLanes = ~Mask{0};

constexpr Mask lane_bit(int lane) { return Mask{1} << lane; }
constexpr bool has_lane(Mask mask, int lane) { return mask >> lane & 1; }
constexpr int first_lane(Mask mask) { return std::countr_zero(mask); }
constexpr u64 low_bits(int count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }
constexpr u64 bit_field(u64 value, int first, int count) { return value >> first & low_bits(count); }
constexpr s64 sign_extend(u64 value, int bits) { return s64(value << (64 - bits)) >> (64 - bits); }
constexpr u64 round_up(u64 value, u64 multiple) { return (value + multiple - 1) / multiple * multiple; }

// `for (int lane : Lanes{mask})` visits the set bits.
struct Lanes {
  Mask mask;
  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  int operator*() const { return first_lane(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator==(const Lanes&) const = default;
};

struct Hex {
  u64 value;
};

// One argument of `cat`. Not a template, to keep the many messages cheap to compile.
class Piece {
 public:
  Piece(const char* text) : text_(text) {}
  Piece(std::string_view text) : text_(text) {}
  Piece(const std::string& text) : text_(text) {}
  Piece(Hex hex) : number_(hex.value), kind_(Kind::hex) {}
  Piece(std::integral auto number)
      : number_(number), kind_(std::is_signed_v<decltype(number)> ? Kind::signed_number : Kind::number) {}
  void append_to(std::string& out) const;

 private:
  enum class Kind { text, number, signed_number, hex };
  std::string_view text_;
  u64 number_ = 0;
  Kind kind_ = Kind::text;
};

std::string join(std::initializer_list<Piece> pieces);
template <class... Parts>
std::string cat(const Parts&... parts) {
  return join({Piece(parts)...});
}

// PTX or a launch that cannot be run at all, as opposed to a fault of a running kernel.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};
[[noreturn]] void malformed(int ptx_line, const std::string& message);

}  // namespace sim
#endif
