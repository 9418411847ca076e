// The steps that the translator composes cvt from.
#include <algorithm>
#include <cstdio>
#include <limits>

#include "formats.h"
#include "lanewise.h"

namespace simulator {
namespace {

template <class To, class From>
To clamp_to(From a) {
  using Limits = std::numeric_limits<To>;
  using Both = std::conditional_t<std::is_integral_v<From>, __int128, From>;
  if (a != a) return sizeof(From) == 8 || sizeof(To) == 8 ? u64(1) << (8 * sizeof(To) - 1) : 0;
  return a <= Both(Limits::min())   ? Limits::min()
         : a >= Both(Limits::max()) ? Limits::max()
                                    : To(a);
}

template <class To, class From>
void define_conversion() {
  char types[16];
  std::snprintf(types, sizeof types, "%s.%s", type_name<To>(), type_name<From>());
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    lanewise("convert", types, [](From a) { return clamp_to<To>(a); });
  } else {
    lanewise("convert", types, [](From a) { return To(a); });
  }
  if constexpr (std::is_integral_v<To> && std::is_integral_v<From> && sizeof(From) == 8) {
    lanewise("clamp", types, [](From a) { return clamp_to<To>(a); });
  }
}

template <class To, class... From>
void define_conversions_to() {
  (define_conversion<To, From>(), ...);
}

template <class... T>
void define_all_pairs() {
  (define_conversions_to<T, T...>(), ...);
}

// Corrects the nearest code by a step, if it lies on the wrong side of the value.
template <u16 (*kNarrow)(float), float (*kWiden)(u32)>
struct Directed {
  static u16 round(float a, bool away_from_zero) {
    u16 code = kNarrow(a);
    float nearest = std::fabs(kWiden(code)), exact = std::fabs(a);
    return away_from_zero ? code + (nearest < exact) : code - (nearest > exact);
  }
  static void define(const char* type) {
    lanewise("narrow.rn", type, [](float a) { return kNarrow(a); });
    lanewise("narrow.rz", type, [](float a) { return round(a, false); });
    lanewise("narrow.rm", type, [](float a) { return round(a, a < 0); });
    lanewise("narrow.rp", type, [](float a) { return round(a, a > 0); });
    lanewise("widen", type, [](u16 a) { return kWiden(a); });
  }
};

template <class F>
u32 to_tf32(float a, F round) {
  return (a != a ? ~kSignBit : round(bit_cast<u32>(a))) & kTf32Bits;
}

template <class T>
void define_packing(const char* types) {
  lanewise("cvt.pack.sat", types, [](s32 high, s32 low, u32 rest) {
    return rest << 16 | u8(clamp_to<T>(high)) << 8 | u8(clamp_to<T>(low));
  });
}

}  // namespace

void define_conversions() {
  define_all_pairs<u8, s8, u16, s16, u32, s32, u64, s64, float, double>();
  Directed<to_f16, from_f16>::define("f16");
  Directed<to_bf16, from_bf16>::define("bf16");
  lanewise("narrow.odd", "f32", [](double a) { return round_to_odd(a); });

  lanewise("narrow.rna", "tf32",
           [](float a) { return to_tf32(a, [](u32 bits) { return bits + 0x1000; }); });
  lanewise("narrow.rn", "tf32", [](float a) { return nearest_tf32(a); });
  lanewise("narrow.rz", "tf32", [](float a) { return to_tf32(a, [](u32 bits) { return bits; }); });

  // PTX has these only with .satfinite.
  lanewise("narrow.rn", "e4m3", [](float a) { return to_e4m3(a); });
  lanewise("narrow.rn", "e5m2", [](float a) { return to_e5m2(a); });
  lanewise("widen", "e4m3", [](u8 a) { return from_e4m3(a); });
  lanewise("widen", "e5m2", [](u8 a) { return from_e5m2(a); });

  lanewise("limit", "f32", [](float a, float most) { return std::clamp(a, -most, most); });
  lanewise("flush", "f16", [](u16 a) -> u16 { return a & 0x7c00 ? a : a & 0x8000; });
  lanewise("flush", "bf16", [](u16 a) -> u16 { return a & 0x7f80 ? a : a & 0x8000; });
  define_packing<s8>("s8.s32.b32");
  define_packing<u8>("u8.s32.b32");
}

}  // namespace simulator
