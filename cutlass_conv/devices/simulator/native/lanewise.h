// Turns a function of scalars into an instruction. Its C++ signature tells the translator the
// operands' types, so one line here is all that a plain instruction needs.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "machine.h"

namespace simulator {

// Registers of 8 and 16 bits take 32 per lane, and whoever reads them ignores the rest.
template <class T>
using Cell = std::conditional_t<(sizeof(T) < 4), u32, T>;

// A table, because a test against it vectorizes on hosts that lack a shift by lane.
struct LaneBits {
  Mask of[kLanes] = {};
  constexpr LaneBits() {
    for (int lane = 0; lane < kLanes; ++lane) of[lane] = 1u << lane;
  }
};
inline constexpr LaneBits kLaneBit;

template <class F>
inline Mask lanes_where(F condition) {
  Mask lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= kLaneBit.of[lane] & -Mask(condition(lane));
  return lanes;
}

template <class T>
struct Source {
  const Cell<T>* cells;
  Source(const Warp& warp, u32 operand) : cells(warp.at<Cell<T>>(operand)) {}
  T operator[](int lane) const { return T(cells[lane]); }
};

template <>
struct Source<bool> {
  Mask lanes;
  Source(const Warp& warp, u32 operand) : lanes(warp.predicate(operand)) {}
  bool operator[](int lane) const { return lanes & kLaneBit.of[lane]; }
};

template <class Bits>
[[gnu::noinline]] void blend(Bits* __restrict to, const Bits* __restrict from, Mask lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    Bits take = -Bits((lanes & kLaneBit.of[lane]) != 0);
    to[lane] = (from[lane] & take) | (to[lane] & ~take);
  }
}

// Sets `lanes` of a register to `value(lane)`, which is evaluated for the other lanes too.
template <class T, class F>
inline void assign(const Warp& warp, u32 operand, Mask lanes, F value) {
  if constexpr (std::is_same_v<T, bool>) {
    warp.set_predicate(operand, lanes_where(value), lanes);
  } else {
    using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;
    Bits spare[kLanes];
    Bits* target = warp.at<Bits>(operand);
    auto* out = reinterpret_cast<Cell<T>*>(lanes == kAllLanes ? target : spare);
#pragma GCC ivdep
#pragma GCC unroll 4
    for (int lane = 0; lane < kLanes; ++lane) out[lane] = T(value(lane));
    if (lanes != kAllLanes) blend(target, spare, lanes);
  }
}

template <class T>
constexpr const char* type_name() {
  constexpr const char* kNames[][4] = {
      {"u8", "u16", "u32", "u64"}, {"s8", "s16", "s32", "s64"}, {"", "", "f32", "f64"}};
  if (std::is_same_v<T, bool>) return "pred";
  return kNames[std::is_signed_v<T> + std::is_floating_point_v<T>][__builtin_ctz(sizeof(T))];
}

template <class F, class Result, class... Sources>
struct Lanewise {
  static void apply(Warp& warp, u32 result, Mask lanes, Source<Sources>... sources) {
    assign<Result>(warp, result, lanes, [=](int lane) { return F()(sources[lane]...); });
  }
  template <size_t... kIndex>
  [[gnu::flatten]] static void run(Warp& warp, const Instruction& in, Mask lanes) {
    apply(warp, in.operands[0], lanes, Source<Sources>(warp, in.operands[1 + kIndex])...);
  }
  template <size_t... kIndex>
  static Handler handler(std::index_sequence<kIndex...>) {
    return run<kIndex...>;
  }
};

template <class F, class Result, class... Sources>
void define_lanewise(const char* names, const char* suffixes, Result (F::*)(Sources...) const) {
  define(names, suffixes,
         Lanewise<F, Result, Sources...>::handler(std::index_sequence_for<Sources...>()),
         {type_name<Result>(), type_name<Sources>()...});
}

template <class F>
void lanewise(const char* names, const char* suffixes, F) {
  define_lanewise(names, suffixes, &F::operator());
}

}  // namespace simulator
