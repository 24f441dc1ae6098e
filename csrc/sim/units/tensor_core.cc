#include "sim/units/tensor_core.h"

#include "sim/instructions/reals.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace sim {
namespace {

template <Type type>
const float* values_of() {
  static const std::vector<float> table = [] {
    std::vector<float> values;
    for (u32 bits = 0; bits < 1u << bits_of(type); ++bits) values.push_back(real_value(bits, type));
    return values;
  }();
  return table.data();
}

// Where in sums[n][16] a lane's element of the accumulator lies.
int element_offset(int element, int rows) {
  int pair = element / 2, halves = rows / 8;
  return (pair / halves * 8 + element % 2) * kTileRows + pair % halves * 8;
}
constexpr u32 lane_offset(u32 lane) { return lane % 4 * 2 * kTileRows + lane / 4; }

}  // namespace

void unpack_elements(const u8* bytes, Type type, int count, float* out) {
  auto each = [&](auto element, auto convert) {
    for (int i = 0; i < count; ++i)
      std::memcpy(&element, bytes + i * sizeof element, sizeof element), out[i] = convert(element);
  };
  auto look_up = [](const float* table) { return [=](u32 bits) { return table[bits]; }; };
  switch (type) {
    case Type::bf16: return each(u16{}, [](u32 bits) { return std::bit_cast<float>(bits << 16); });
    case Type::tf32: return each(u32{}, [](u32 bits) { return std::bit_cast<float>(bits & ~0x1FFFu); });
    case Type::f16: return each(u16{}, look_up(values_of<Type::f16>()));
    case Type::e4m3: return each(u8{}, look_up(values_of<Type::e4m3>()));
    case Type::e5m2: return each(u8{}, look_up(values_of<Type::e5m2>()));
    case Type::e2m3: return each(u8{}, look_up(values_of<Type::e2m3>()));
    case Type::e3m2: return each(u8{}, look_up(values_of<Type::e3m2>()));
    default:
      for (int i = 0, bits = bits_of(type); i < count; ++i) {
        u64 raw = bytes[i * bits / 8] >> i * bits % 8;
        out[i] = type == Type::e2m1 ? values_of<Type::e2m1>()[raw & 15] : s64(extend(raw, type));
      }
  }
}

WIDEST_VECTORS
void multiply_tile(const float* a, const float* b, int columns, int depth, int n_stride, int k_stride, float* out,
                   bool onto) {
  typedef float Eight __attribute__((vector_size(32), aligned(4)));
  for (int n = 0; n < columns; n += 4) {
    Eight sums[4][2] = {};
    Eight* results = reinterpret_cast<Eight*>(out + n * kTileRows);
#pragma GCC unroll 8
    for (int j = 0; j < 8; ++j)
      if (onto) sums[j / 2][j % 2] = results[j];
    for (int k = 0; k < depth; ++k) {
      const Eight* column = reinterpret_cast<const Eight*>(a + k * kTileRows);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        float factor = b[(n + j) * n_stride + k * k_stride];
        sums[j][0] += column[0] * factor;
        sums[j][1] += column[1] * factor;
      }
    }
#pragma GCC unroll 8
    for (int j = 0; j < 8; ++j) results[j] = sums[j / 2][j % 2];
  }
}

void unpack_a_fragment(const u32* words, int registers, Type type, float* a) {
  int per_word = 32 / bits_of(type);
  float values[kLanes * 32];
  for (int r = 0; r < registers; ++r) {
    unpack_elements(reinterpret_cast<const u8*>(words + r * kLanes), type, kLanes * per_word, values);
    for (int row = 0; row < 8; ++row)
      for (int k = 0; k < 4 * per_word; ++k)
        a[(r / 2 * 4 * per_word + k) * kTileRows + r % 2 * 8 + row] = values[row * 4 * per_word + k];
  }
}

void begin_sums(const u32* words, int rows, int columns, Type type, float* sums) {
  if (type != Type::f32 || rows != kTileRows) std::fill_n(sums, columns * kTileRows, 0);
  for (int element = 0; type == Type::f32 && element < rows * columns / kLanes; ++element) {
    float* first = sums + element_offset(element, rows);
    for (int lane = 0; lane < kLanes; ++lane)
      first[lane_offset(lane)] = std::bit_cast<float>(words[element * kLanes + lane]);
  }
}

void finish_sums(const float* sums, int rows, int columns, Type type, bool saturate, u32* words) {
  for (int element = 0; element < rows * columns / kLanes; ++element) {
    auto sum = [first = sums + element_offset(element, rows)](int lane) { return first[lane_offset(lane)]; };
    u32* word = words + (type == Type::f16 ? element / 2 : element) * kLanes;
    if (type == Type::f32) {
      for (int lane = 0; lane < kLanes; ++lane) word[lane] = std::bit_cast<u32>(sum(lane));
    } else if (type == Type::f16) {
      for (int lane = 0; lane < kLanes; ++lane) {
        u16& half = reinterpret_cast<u16*>(word + lane)[element % 2];
        half = real_bits(real_value(half, type) + sum(lane), type);
      }
    } else {
      for (int lane = 0; lane < kLanes; ++lane) {
        s64 total = s32(word[lane]) + s64(sum(lane));
        word[lane] = saturate ? saturate_s32(total) : total;
      }
    }
  }
}

void UndefinedLines::add_a_register(int index, Mask undefined) {
  for (int lane : Lanes{undefined}) rows |= 1 << (index % 2 * 8 + lane / 4);
}

Mask UndefinedLines::in_accumulator(int index, int rows_in_tile, Type type) const {
  int pair = type == Type::f16 ? index : index / 2, halves = rows_in_tile / 8;
  u32 bad_rows = rows >> pair % halves * 8, bad_columns = columns[pair / halves];
  bad_columns = type == Type::f16 ? bad_columns & bad_columns >> 1 : bad_columns >> index % 2;
  Mask lanes = 0;
  for (int lane = 0; (bad_rows || bad_columns) && lane < kLanes; ++lane)
    lanes |= ((bad_rows >> lane / 4 | bad_columns >> lane % 4 * 2) & 1) << lane;
  return lanes;
}

}  // namespace sim
