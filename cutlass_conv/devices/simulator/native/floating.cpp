// Arithmetic on f32 and f64. The translator builds the 16-bit and packed forms, .ftz, .sat and the
// directed roundings from these. Approximate instructions give the host's accurate result.
#include <cfenv>

#include "formats.h"
#include "lanewise.h"

namespace simulator {
namespace {

// Unlike the host's, these are defined for zeros of unlike sign.
template <class T>
T minimum(T a, T b) {
  return a != a || b < a || (a == b && std::copysign(T(1), b) < 0) ? b : a;
}

template <class T>
T maximum(T a, T b) {
  return a != a || b > a || (a == b && std::copysign(T(1), a) < 0) ? b : a;
}

template <class T>
void define_comparisons(const char* type) {
  lanewise("setp.eq", type, [](T a, T b) { return a == b; });
  lanewise("setp.ne", type, [](T a, T b) -> bool { return (a < b) | (a > b); });
  lanewise("setp.lt", type, [](T a, T b) { return a < b; });
  lanewise("setp.le", type, [](T a, T b) { return a <= b; });
  lanewise("setp.gt", type, [](T a, T b) { return a > b; });
  lanewise("setp.ge", type, [](T a, T b) { return a >= b; });
  lanewise("setp.equ", type, [](T a, T b) { return !((a < b) | (a > b)); });
  lanewise("setp.neu", type, [](T a, T b) { return a != b; });
  lanewise("setp.ltu", type, [](T a, T b) { return !(a >= b); });
  lanewise("setp.leu", type, [](T a, T b) { return !(a > b); });
  lanewise("setp.gtu", type, [](T a, T b) { return !(a <= b); });
  lanewise("setp.geu", type, [](T a, T b) { return !(a < b); });
  lanewise("setp.num", type, [](T a, T b) { return !std::isunordered(a, b); });
  lanewise("setp.nan", type, [](T a, T b) { return std::isunordered(a, b); });
  lanewise("testp.finite", type, [](T a) { return std::isfinite(a); });
  lanewise("testp.infinite", type, [](T a) { return std::isinf(a); });
  lanewise("testp.number", type, [](T a) { return a == a; });
  lanewise("testp.notanumber", type, [](T a) { return a != a; });
  lanewise("testp.normal", type, [](T a) { return a == 0 || std::isnormal(a); });
  lanewise("testp.subnormal", type, [](T a) { return std::fpclassify(a) == FP_SUBNORMAL; });
}

template <class T>
void define_arithmetic(const char* type) {
  lanewise("mov", type, [](T a) { return a; });
  lanewise("selp", type, [](T a, T b, bool first) { return first ? a : b; });
  lanewise("add", type, [](T a, T b) { return a + b; });
  lanewise("sub", type, [](T a, T b) { return a - b; });
  lanewise("mul", type, [](T a, T b) { return a * b; });
  lanewise("fma mad", type, [](T a, T b, T c) { return std::fma(a, b, c); });
  lanewise("div div.full", type, [](T a, T b) { return a / b; });
  lanewise("rcp", type, [](T a) { return 1 / a; });
  lanewise("sqrt sqrt.approx", type, [](T a) { return std::sqrt(a); });
  lanewise("rsqrt.approx", type, [](T a) -> T { return 1 / std::sqrt(double(a)); });
  lanewise("abs", type, [](T a) { return std::fabs(a); });
  lanewise("neg", type, [](T a) { return -a; });
  lanewise("copysign", type, [](T sign, T a) { return std::copysign(a, sign); });
  lanewise("min", type, [](T a, T b) { return minimum(a, b); });
  lanewise("max", type, [](T a, T b) { return maximum(a, b); });
  lanewise("flush", type, [](T a) { return flush_subnormal(a); });
  lanewise("saturate", type, [](T a) -> T { return a > 1 ? 1 : a > 0 ? a : 0; });
  lanewise("round.rni", type, [](T a) { return std::nearbyint(a); });
  lanewise("round.rzi", type, [](T a) { return std::trunc(a); });
  lanewise("round.rmi", type, [](T a) { return std::floor(a); });
  lanewise("round.rpi", type, [](T a) { return std::ceil(a); });
  define_comparisons<T>(type);
}

template <int kMode>
void set_rounding(Warp&, const Instruction&, Mask) {
  std::fesetround(kMode);
}

double upper_word(double a) { return bit_cast<double>(bit_cast<u64>(a) >> 32 << 32); }

}  // namespace

void define_float_operations() {
  define_arithmetic<float>("f32");
  define_arithmetic<double>("f64");

  lanewise("min.NaN", "f32",
           [](float a, float b) { return a != a || b != b ? NAN : minimum(a, b); });
  lanewise("max.NaN", "f32",
           [](float a, float b) { return a != a || b != b ? NAN : maximum(a, b); });
  lanewise("relu", "f32", [](float a) { return a <= 0 ? 0 : a; });
  lanewise("rcp.approx", "f32", [](float a) { return 1 / a; });
  lanewise("rcp.approx", "f64", [](double a) { return upper_word(1 / upper_word(a)); });
  // It multiplies by the reciprocal, which is zero for the largest divisors.
  lanewise("div.approx", "f32",
           [](float a, float b) { return a / (std::fabs(b) > 0x1p126f ? b * INFINITY : b); });
  lanewise("ex2.approx", "f32", [](float a) { return std::exp2(a); });
  lanewise("lg2.approx", "f32", [](float a) { return std::log2(a); });
  lanewise("sin.approx", "f32", [](float a) { return std::sin(a); });
  lanewise("cos.approx", "f32", [](float a) { return std::cos(a); });
  lanewise("tanh.approx", "f32", [](float a) { return std::tanh(a); });

  // For 16-bit operands, whose product a double holds exactly.
  lanewise("fma.odd", "f32", [](float a, float b, float c) {
    double product = double(a) * b, sum = product + c, share = sum - product;
    return round_to_odd(sum, (product - (sum - share)) + (c - share));
  });

  define("rounding.rn", set_rounding<FE_TONEAREST>);
  define("rounding.rz", set_rounding<FE_TOWARDZERO>);
  define("rounding.rm", set_rounding<FE_DOWNWARD>);
  define("rounding.rp", set_rounding<FE_UPWARD>);
}

}  // namespace simulator
