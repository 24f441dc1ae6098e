#include "sim/units/tensor_core.h"

#include "sim/instructions/reals.h"

// The loader picks the widest version that the CPU has. All of them give the same bits.
#if defined(__x86_64__) && defined(__GLIBC__)
#include <immintrin.h>
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#define HAS_AVX512 __builtin_cpu_supports("avx512f")
#else
#define WIDEST_VECTORS
#define HAS_AVX512 false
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

template <int kWidth>
struct Floats {
  typedef float Vector __attribute__((vector_size(4 * kWidth), aligned(4)));
};
using Sixteen = Floats<16>::Vector;

// Does `kColumns` columns, whose sums stay in vector registers.
template <int kWidth, int kColumns>
[[gnu::always_inline]] inline void multiply_columns(const float* a, const float* b, int depth, int n_stride,
                                                    int k_stride, float* out, bool onto) {
  using Vector = Floats<kWidth>::Vector;
  constexpr int kParts = kTileRows / kWidth;
  Vector sums[kColumns * kParts] = {};
#pragma GCC unroll 8
  for (int j = 0; j < kColumns * kParts; ++j)
    if (onto) sums[j] = reinterpret_cast<Vector*>(out)[j];
  for (int k = 0; k < depth; ++k) {
    const Vector* column = reinterpret_cast<const Vector*>(a + k * kTileRows);
#pragma GCC unroll 8
    for (int j = 0; j < kColumns * kParts; ++j) sums[j] += column[j % kParts] * b[j / kParts * n_stride + k * k_stride];
  }
#pragma GCC unroll 8
  for (int j = 0; j < kColumns * kParts; ++j) reinterpret_cast<Vector*>(out)[j] = sums[j];
}

// Exact products need no rounding of their own, so fused multiply-adds give the same sums. Returns the columns done.
#if defined(__x86_64__) && defined(__GLIBC__)
[[gnu::target("avx512f")]] int multiply_fused(const float* a, const float* b, int columns, int depth, int n_stride,
                                              int k_stride, float* out) {
  int n = 0;
  for (; n + 8 <= columns; n += 8) {
    __m512 sums[8];
    for (int j = 0; j < 8; ++j) sums[j] = _mm512_loadu_ps(out + (n + j) * kTileRows);
    for (int k = 0; k < depth; ++k) {
      __m512 column = _mm512_loadu_ps(a + k * kTileRows);
      const float* factors = b + n * n_stride + k * k_stride;
      for (int j = 0; j < 8; ++j) sums[j] = _mm512_fmadd_ps(column, _mm512_set1_ps(factors[j * n_stride]), sums[j]);
    }
    for (int j = 0; j < 8; ++j) _mm512_storeu_ps(out + (n + j) * kTileRows, sums[j]);
  }
  return n;
}
#else
int multiply_fused(const float*, const float*, int, int, int, int, float*) { return 0; }
#endif

// Four registers of an f32 accumulator hold 8 columns. The two that hold the even columns, or the odd ones, are a
// matrix of 16 rows by 4, and its transpose is those columns. Dealing elements out by twos, twice, transposes it.
template <bool kToColumns>
[[gnu::always_inline]] inline void transpose_accumulator(float* words, float* sums, int columns) {
  for (int group = 0; group < columns / 4; ++group) {
    Sixteen* halves = reinterpret_cast<Sixteen*>(words + (group / 2 * 4 + group % 2) * kLanes);
    Sixteen* lines = reinterpret_cast<Sixteen*>(sums) + group / 2 * 8 + group % 2;
    Sixteen* rows[] = {halves, halves + 1, halves + 4, halves + 5};
    Sixteen v[4];
    for (int i = 0; i < 4; ++i) v[i] = kToColumns ? *rows[i] : lines[2 * i];
    for (int round = 0; round < 2; ++round) {
      Sixteen next[4];
      for (int i = 0; i < 2; ++i) {
        if constexpr (kToColumns) {
          Sixteen x = v[2 * i], y = v[2 * i + 1];
          next[i] = __builtin_shufflevector(x, y, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
          next[i + 2] = __builtin_shufflevector(x, y, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
        } else {
          Sixteen x = v[i], y = v[i + 2];
          next[2 * i] = __builtin_shufflevector(x, y, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
          next[2 * i + 1] = __builtin_shufflevector(x, y, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
      }
      for (int i = 0; i < 4; ++i) v[i] = next[i];
    }
    for (int i = 0; i < 4; ++i) (kToColumns ? lines[2 * i] : *rows[i]) = v[i];
  }
}

}  // namespace

WIDEST_VECTORS
void unpack_elements(const u8* bytes, Type type, int count, float* out) {
  auto each = [&](auto element, auto convert) __attribute__((always_inline)) {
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
                   bool onto, bool moderate) {
  int n = moderate && onto && HAS_AVX512 ? multiply_fused(a, b, columns, depth, n_stride, k_stride, out) : 0;
  for (int wide = HAS_AVX512 ? columns / 8 * 8 : 0; n < wide; n += 8)
    multiply_columns<16, 8>(a, b + n * n_stride, depth, n_stride, k_stride, out + n * kTileRows, onto);
  for (; n < columns; n += 4)
    multiply_columns<8, 4>(a, b + n * n_stride, depth, n_stride, k_stride, out + n * kTileRows, onto);
}

WIDEST_VECTORS
bool are_moderate(const float* values, int count) {
  constexpr u32 kLeast = std::bit_cast<u32>(0x1p-63f), kSpan = std::bit_cast<u32>(0x1p63f) - kLeast;
  u32 outside = 0;
  for (int i = 0; i < count; ++i) {
    u32 magnitude = std::bit_cast<u32>(values[i]) & 0x7FFFFFFF;
    outside |= (magnitude != 0) & (magnitude - kLeast >= kSpan);
  }
  return !outside;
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

WIDEST_VECTORS
void begin_sums(const u32* words, int rows, int columns, Type type, float* sums) {
  if (type == Type::f32 && rows == kTileRows)
    return transpose_accumulator<true>(reinterpret_cast<float*>(const_cast<u32*>(words)), sums, columns);
  std::fill_n(sums, columns * kTileRows, 0);
  for (int element = 0; type == Type::f32 && element < rows * columns / kLanes; ++element) {
    float* first = sums + element_offset(element, rows);
    for (int lane = 0; lane < kLanes; ++lane)
      first[lane_offset(lane)] = std::bit_cast<float>(words[element * kLanes + lane]);
  }
}

WIDEST_VECTORS
void finish_sums(const float* sums, int rows, int columns, Type type, bool saturate, u32* words) {
  if (type == Type::f32 && rows == kTileRows)
    return transpose_accumulator<false>(reinterpret_cast<float*>(words), const_cast<float*>(sums), columns);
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
