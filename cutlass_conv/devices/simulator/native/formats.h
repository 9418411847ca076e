// The float formats that the host lacks, as bit patterns. The common conversions have no branches
// that a compiler cannot turn into selects, so that they vectorize.
#pragma once

#include <cmath>

#include "machine.h"

namespace simulator {

constexpr u32 kSignBit = 0x80000000, kInfinity = 0x7f800000;
constexpr u32 kTf32Bits = 0xffffe000;
constexpr u32 kNan16 = 0x7fff;

inline float from_bf16(u32 bits) { return bit_cast<float>(bits << 16); }

inline float from_f16(u32 bits) {
  u32 magnitude = bits & 0x7fff;
  u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  u32 subnormal = bit_cast<u32>(float(s32(magnitude)) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits << 16 & kSignBit));
}

inline float from_e5m2(u32 bits) { return from_f16(bits << 8); }

inline float from_e4m3(u32 bits) {
  // Moved into an f16 it has the same digits, and a bias that is 8 too large.
  u32 magnitude = bits & 0x7f;
  return from_f16(magnitude == 0x7f ? kNan16 : (bits & 0x80) << 8 | magnitude << 7) * 256;
}

// Drops the low `kDropped` bits, rounding to nearest and ties to even.
template <int kDropped>
inline u32 round_off(u32 bits) {
  return (bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

// The nearest code of a format with these digits and this bias, not yet limited to its range.
template <int kMantissa, int kBias>
inline u32 nearest_code(u32 magnitude) {
  constexpr u32 kRebias = (127 - kBias) << 23;
  // The last place of this number is the format's smallest step, so adding it rounds.
  constexpr u32 kAligner = (127 + 24 - kBias - kMantissa) << 23;
  u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(kAligner)) - kAligner;
  return magnitude < kRebias + (1u << 23) ? subnormal
                                          : round_off<23 - kMantissa>(magnitude - kRebias);
}

// The nearest value, with anything beyond the code `kLargest` becoming that code.
template <int kWidth, int kMantissa, int kBias, u32 kLargest>
inline u32 narrow(float value) {
  u32 bits = bit_cast<u32>(value), magnitude = bits & ~kSignBit;
  u32 code = nearest_code<kMantissa, kBias>(magnitude);
  code = (code < kLargest ? code : kLargest) | (bits & kSignBit) >> (32 - kWidth);
  return magnitude > kInfinity ? (1u << (kWidth - 1)) - 1 : code;
}

inline u16 to_f16(float value) { return narrow<16, 10, 15, 0x7c00>(value); }
inline u8 to_e4m3(float value) { return narrow<8, 3, 7, 0x7e>(value); }
inline u8 to_e5m2(float value) { return narrow<8, 2, 15, 0x7b>(value); }

inline u16 to_bf16(float value) {
  return value != value ? kNan16 : round_off<16>(bit_cast<u32>(value));
}

inline u32 nearest_tf32(float value) {
  return value != value ? ~kSignBit & kTf32Bits : round_off<13>(bit_cast<u32>(value)) << 13;
}

// Rounds `value + error` to odd, where `error` is too small to change the double. A later rounding
// to a format at least two bits shorter then gives what rounding once would have.
inline float round_to_odd(double value, double error = 0) {
  float nearest = float(value);
  double rest = (value - nearest) + error;
  u32 bits = bit_cast<u32>(nearest);
  if (!std::isfinite(value) || (value == nearest && error == 0)) return nearest;
  bool overshot = std::isinf(nearest) || (nearest != 0 && (rest < 0) != (nearest < 0));
  return bit_cast<float>((bits - overshot) | 1);
}

template <class T>
inline T flush_subnormal(T value) {
  constexpr T kSmallest = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
  return std::fabs(value) < kSmallest ? std::copysign(T(0), value) : value;
}

}  // namespace simulator
