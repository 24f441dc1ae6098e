// Helpers for instructions of the form `op d, a, b, ...` that treat each lane alike.
#pragma once

#include "sim/exec/decoder.h"

namespace sim {

template <class T>
using WordOf = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T>
T from_word(WordOf<T> word) {
  if constexpr (std::is_floating_point_v<T>) return std::bit_cast<T>(word);
  else return T(word);
}

template <class T>
WordOf<T> to_word(T value) {
  if constexpr (std::is_floating_point_v<T>) return std::bit_cast<WordOf<T>>(value);
  else return WordOf<T>(value);
}

template <class T>
constexpr Type type_of() {
  if (std::is_floating_point_v<T>) return sizeof(T) == 8 ? Type::f64 : Type::f32;
  return sizeof(T) == 8 ? Type::b64 : sizeof(T) == 4 ? Type::b32 : Type::b16;
}

// A source that can be read as an array of `WordOf` its type.
Operand exact_source(Decoder& d, size_t index, Type type);

template <class F, class R, class... A, size_t... I>
void lanewise_with(Decoder& d, F f, R (F::*)(A...) const, std::index_sequence<I...>) {
  Operand out = d.dest(0, type_of<R>());
  std::array<Operand, sizeof...(A)> in{exact_source(d, I + 1, type_of<A>())...};
  d.run([=](Warp& warp, Mask lanes) {
    WordOf<R> results[kLanes];
    const void* sources[] = {warp.words<u32>(in[I])...};
    for (int lane = 0; lane < kLanes; ++lane)
      results[lane] = to_word<R>(f(from_word<A>(static_cast<const WordOf<A>*>(sources[I])[lane])...));
    warp.write(out, lanes, results);
  });
}

// For frequent instructions: a loop that the compiler can vectorize, typed by the signature of `f`.
// It computes inactive lanes too, so `f` must be defined for any input.
template <class F>
void lanewise(Decoder& d, F f) {
  [&]<class R, class... A>(R (F::*call)(A...) const) {
    lanewise_with(d, f, call, std::index_sequence_for<A...>());
  }(&F::operator());
}

// For the rest: one shared loop. `f` gets up to four sources, each extended to 64 bits as its type says.
using Scalar = std::function<u64(const u64* in)>;
void each_lane(Decoder& d, Type out, const std::vector<Type>& in, Scalar f);

}  // namespace sim
