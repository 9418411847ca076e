// Integer, bit and predicate instructions.
#include <limits>

#include "lanewise.h"

namespace simulator {
namespace {

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

template <class T>
using Wide = std::conditional_t<
    sizeof(T) == 2, std::conditional_t<std::is_signed_v<T>, s32, u32>,
    std::conditional_t<sizeof(T) == 4, std::conditional_t<std::is_signed_v<T>, s64, u64>,
                       std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>>>;

template <class T>
T high_product(T a, T b) {
  return Wide<T>(a) * b >> kBits<T>;
}

template <class T>
T low_bits(u32 count) {
  return count >= kBits<T> ? T(~T(0)) : T((u64(1) << count) - 1);
}

template <class T>
T shift_left(T a, u32 by) {
  return by < kBits<T> ? T(a << by) : T(0);
}

template <class T>
T shift_right(T a, u32 by) {
  if (std::is_signed_v<T>) return a >> (by < kBits<T> ? by : kBits<T> - 1);
  return by < kBits<T> ? a >> by : 0;
}

template <class T>
T extract_field(T a, u32 start, u32 length) {
  start &= 0xff, length &= 0xff;
  if (length == 0) return 0;
  T mask = low_bits<T>(length), field = shift_right(a, start) & mask;
  bool negative = std::is_signed_v<T> && (shift_right(a, start + length - 1) & 1);
  return negative ? field | ~mask : field;
}

template <class T>
u32 highest_bit(T a) {
  u64 bits = std::is_signed_v<T> && s64(a) < 0 ? ~s64(a) : a;
  return bits ? 63 - __builtin_clzll(bits) : ~0u;
}

s32 saturate(s64 a) { return a < INT32_MIN ? INT32_MIN : a > INT32_MAX ? INT32_MAX : a; }
u64 join(u32 low, u32 high) { return u64(high) << 32 | low; }

u32 permute_bytes(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    u32 selector = selectors >> 4 * i;
    u32 byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
  }
  return result;
}

template <class A, class B>
void define_dot_product(const char* types) {
  lanewise("dp4a", types, [](u32 a, u32 b, u32 sum) {
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8) sum += A(a >> shift) * B(b >> shift);
    return sum;
  });
}

// What does not depend on the sign.
template <class T>
void define_bitwise(const char* types) {
  lanewise("mov", types, [](T a) { return a; });
  lanewise("selp", types, [](T a, T b, bool first) { return first ? a : b; });
  lanewise("add", types, [](T a, T b) -> T { return a + b; });
  lanewise("sub", types, [](T a, T b) -> T { return a - b; });
  lanewise("neg", types, [](T a) -> T { return -a; });
  lanewise("mul.lo", types, [](T a, T b) -> T { return a * b; });
  lanewise("mad.lo", types, [](T a, T b, T c) -> T { return a * b + c; });
  lanewise("and", types, [](T a, T b) -> T { return a & b; });
  lanewise("or", types, [](T a, T b) -> T { return a | b; });
  lanewise("xor", types, [](T a, T b) -> T { return a ^ b; });
  lanewise("not", types, [](T a) -> T { return ~a; });
  lanewise("cnot", types, [](T a) -> T { return !a; });
  lanewise("shl", types, [](T a, u32 by) { return shift_left(a, by); });
  lanewise("setp.eq", types, [](T a, T b) { return a == b; });
  lanewise("setp.ne", types, [](T a, T b) { return a != b; });
  if constexpr (sizeof(T) >= 4) {
    lanewise("popc", types, [](T a) -> u32 { return __builtin_popcountll(a); });
    lanewise("clz", types, [](T a) -> u32 { return kBits<T> - 1 - highest_bit(a); });
    lanewise("brev", types, [](T a) {
      T result = 0;
      for (u32 bit = 0; bit < kBits<T>; ++bit) result = result << 1 | (a >> bit & 1);
      return result;
    });
    lanewise("bfi", types, [](T field, T base, u32 start, u32 length) -> T {
      T mask = shift_left(low_bits<T>(length & 0xff), start & 0xff);
      return (base & ~mask) | (shift_left(field, start & 0xff) & mask);
    });
    // The translator makes add.cc, addc and their kin from these.
    lanewise("carry.add", types,
             [](T a, T b, u32 in) -> u32 { return T(a + b) < a || T(a + b + in) < T(a + b); });
    lanewise("carry.sub", types, [](T a, T b, u32 in) -> u32 { return a < b || T(a - b) < in; });
    lanewise("carried.add", types, [](T a, T b, u32 in) -> T { return a + b + in; });
    lanewise("carried.sub", types, [](T a, T b, u32 in) -> T { return a - b - in; });
  }
}

template <class T>
void define_arithmetic(const char* types) {
  lanewise("min", types, [](T a, T b) { return a < b ? a : b; });
  lanewise("max", types, [](T a, T b) { return a > b ? a : b; });
  lanewise("shr", types, [](T a, u32 by) { return shift_right(a, by); });
  lanewise("mul.hi", types, [](T a, T b) { return high_product(a, b); });
  lanewise("mad.hi", types, [](T a, T b, T c) -> T { return high_product(a, b) + c; });
  lanewise("sad", types, [](T a, T b, T c) -> T { return c + (a < b ? b - a : a - b); });
  // A GPU does not trap on a zero divisor or on overflow, so the host must not.
  lanewise("div", types, [](T a, T b) -> T {
    return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? -a : a / b;
  });
  lanewise("rem", types, [](T a, T b) -> T {
    return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? 0 : a % b;
  });
  constexpr bool kSigned = std::is_signed_v<T>;
  lanewise(kSigned ? "setp.lt" : "setp.lt setp.lo", types, [](T a, T b) { return a < b; });
  lanewise(kSigned ? "setp.le" : "setp.le setp.ls", types, [](T a, T b) { return a <= b; });
  lanewise(kSigned ? "setp.gt" : "setp.gt setp.hi", types, [](T a, T b) { return a > b; });
  lanewise(kSigned ? "setp.ge" : "setp.ge setp.hs", types, [](T a, T b) { return a >= b; });
  if constexpr (kSigned) lanewise("abs", types, [](T a) -> T { return a < 0 ? -a : a; });
  if constexpr (sizeof(T) <= 4) {
    lanewise("mul.wide", types, [](T a, T b) { return Wide<T>(a) * Wide<T>(b); });
    lanewise("mad.wide", types, [](T a, T b, Wide<T> c) { return Wide<T>(a) * Wide<T>(b) + c; });
  }
  if constexpr (sizeof(T) >= 4) {
    lanewise("bfe", types, [](T a, u32 at, u32 length) { return extract_field(a, at, length); });
    lanewise("bfind", types, [](T a) { return highest_bit(a); });
    lanewise("bfind.shiftamt", types,
             [](T a) { return highest_bit(a) == ~0u ? ~0u : kBits<T> - 1 - highest_bit(a); });
  }
  if constexpr (sizeof(T) == 4) {
    lanewise("mul24.lo", types, [](T a, T b) -> T { return (T(a << 8) >> 8) * (T(b << 8) >> 8); });
    lanewise("szext.wrap", types, [](T a, u32 bits) { return extract_field(a, 0, bits & 31); });
    lanewise("szext.clamp", types,
             [](T a, u32 bits) { return extract_field(a, 0, bits < 32 ? bits : 32); });
  }
}

template <class F>
void predicate_logic(Warp& warp, const Instruction& in, Mask lanes) {
  Mask value = F()(warp.predicate(in.operands[1]), warp.predicate(in.operands[2]));
  warp.set_predicate(in.operands[0], value, lanes);
}

template <Mask kFlip>
void predicate_move(Warp& warp, const Instruction& in, Mask lanes) {
  warp.set_predicate(in.operands[0], warp.predicate(in.operands[1]) ^ kFlip, lanes);
}

}  // namespace

void define_integer_operations() {
  define_bitwise<u16>("b16 u16 s16");
  define_bitwise<u32>("b32 u32 s32");
  define_bitwise<u64>("b64 u64 s64");
  define_arithmetic<u16>("u16 b16");
  define_arithmetic<u32>("u32 b32");
  define_arithmetic<u64>("u64 b64");
  define_arithmetic<s16>("s16");
  define_arithmetic<s32>("s32");
  define_arithmetic<s64>("s64");
  define_dot_product<u8, u8>("u32.u32");
  define_dot_product<u8, s8>("u32.s32");
  define_dot_product<s8, u8>("s32.u32");
  define_dot_product<s8, s8>("s32.s32");

  lanewise("add.sat", "s32", [](s32 a, s32 b) { return saturate(s64(a) + b); });
  lanewise("sub.sat", "s32", [](s32 a, s32 b) { return saturate(s64(a) - b); });
  lanewise("min.relu", "s32", [](s32 a, s32 b) { return std::max(std::min(a, b), 0); });
  lanewise("max.relu", "s32", [](s32 a, s32 b) { return std::max(std::max(a, b), 0); });
  lanewise("prmt", "b32", [](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); });
  lanewise("lop3", "b32", [](u32 a, u32 b, u32 c, u32 t) { return look_up_bits(a, b, c, t); });
  lanewise("shf.l.wrap", "b32",
           [](u32 a, u32 b, u32 by) -> u32 { return join(a, b) << (by & 31) >> 32; });
  lanewise("shf.r.wrap", "b32",
           [](u32 a, u32 b, u32 by) -> u32 { return join(a, b) >> (by & 31); });
  lanewise("shf.l.clamp", "b32",
           [](u32 a, u32 b, u32 by) -> u32 { return join(a, b) << std::min(by, 32u) >> 32; });
  lanewise("shf.r.clamp", "b32",
           [](u32 a, u32 b, u32 by) -> u32 { return join(a, b) >> std::min(by, 32u); });
  lanewise("bmsk.wrap", "b32", [](u32 at, u32 n) { return low_bits<u32>(n & 31) << (at & 31); });
  lanewise("bmsk.clamp", "b32", [](u32 at, u32 n) { return shift_left(low_bits<u32>(n), at); });

  // Vectors in mov, and the halves of packed types.
  lanewise("pack", "b16", [](u8 low, u8 high) -> u16 { return high << 8 | low; });
  lanewise("pack", "b32", [](u16 low, u16 high) { return u32(high) << 16 | low; });
  lanewise("pack", "b64", [](u32 low, u32 high) { return join(low, high); });
  lanewise("low", "b16", [](u16 a) { return u8(a); });
  lanewise("low", "b32", [](u32 a) { return u16(a); });
  lanewise("low", "b64", [](u64 a) { return u32(a); });
  lanewise("high", "b16", [](u16 a) { return u8(a >> 8); });
  lanewise("high", "b32", [](u32 a) { return u16(a >> 16); });
  lanewise("high", "b64", [](u64 a) { return u32(a >> 32); });

  define("and", "pred", predicate_logic<std::bit_and<Mask>>, {"pred", "pred", "pred"});
  define("or", "pred", predicate_logic<std::bit_or<Mask>>, {"pred", "pred", "pred"});
  define("xor", "pred", predicate_logic<std::bit_xor<Mask>>, {"pred", "pred", "pred"});
  define("mov", "pred", predicate_move<0>, {"pred", "pred"});
  define("not", "pred", predicate_move<kAllLanes>, {"pred", "pred"});
}

}  // namespace simulator
