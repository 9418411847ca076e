// Epilogue functors. A functor does the arithmetic on finished sums, in the accumulator's type, and
// a family only moves its data. The family calls
//
//   Functor::apply(arguments, values, load);
//
// on a run of sums in `values[0]`, and gets a run for each output in `values`. `load(i, run)` must
// fill `run` with operand `i` at the same elements. `round_run` then rounds each result, once.
// If `kMeasures`, the family also takes the first output's moments: see `moments.h`. If that output
// `kIsGradient`, it takes `GradientSums` instead, with the whole operand `kNormInput` and `mean`.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <tuple>

#include "common/moments.h"
#include "common/pointwise.h"

namespace cutlass_conv {

// How a family fetches an operand.
enum class Access { kPerChannel, kWhole, kStrided };

// One value for each channel, in the output's type or in the accumulator's.
struct PerChannel {
  static constexpr Access kAccess = Access::kPerChannel;
};

// Shaped and typed as the output, with adjacent channels.
struct Whole {
  static constexpr Access kAccess = Access::kWhole;
};

// Any strides, zeros included. It is read an element at a time.
template <class T>
struct Strided {
  using Type = T;
  static constexpr Access kAccess = Access::kStrided;
};

struct Operand {
  const void* data;
  int64_t n, d, h, w, c;  // strides, in elements
  int element_bytes;      // 0 if it is absent

  // Each test is made once for all the channels.
  template <class Element, class Sum, int kCount>
  CUTLASS_CONV_DEVICE void gather(const int (&channels)[kCount], Sum* values, Sum absent) const {
    auto each = [&](auto* from) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = Sum(from[uint32_t(channels[i]) * uint64_t(c)]);
    };
    if (!element_bytes) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = absent;
    } else if (sizeof(Element) == sizeof(Sum) || element_bytes == sizeof(Sum)) {
      each(static_cast<const Sum*>(data));
    } else {
      each(static_cast<const Element*>(data));
    }
  }
};

enum class Activation : int { kNone, kRelu, kRelu6, kLeakyRelu, kSilu, kGelu, kHardswish };

template <class Sum, int kOperands, int kConstants>
struct EpilogueArguments {
  Operand operands[kOperands];
  Tensor second_output;
  Slots<Sum> moments;     // of the first output, as rounded
  Activation activation;  // of the general epilogue
  Sum constants[kConstants];
};

template <class Output, int kConstants, class... Operands>
struct FunctorBase {
  using Element = Output;
  using Sum = std::conditional_t<std::is_same_v<Element, double>, double, float>;
  using Math = Pointwise<Sum, sizeof(Element) == 2>;
  static constexpr bool kIsGeneral = false, kMeasures = false, kIsGradient = false;
  static constexpr int kNormInput = -1;
  static constexpr int kOperands = sizeof...(Operands);
  static constexpr int kSlots = kOperands ? kOperands : 1;  // C++ has no empty arrays
  using Arguments = EpilogueArguments<Sum, kSlots, kConstants ? kConstants : 1>;

  template <int kIndex>
  using OperandType = std::tuple_element_t<kIndex, std::tuple<Operands...>>;
  template <int kIndex>
  static constexpr Access kAccess = OperandType<kIndex>::kAccess;

  // How many of the first `among` operands are fetched in this way.
  static constexpr int count(Access access, int among = kOperands) {
    int index = 0, found = 0;
    ((found += index++ < among && Operands::kAccess == access), ...);
    return found;
  }

  // Only a scale, which comes first, and a bias can be absent.
  template <int kIndex, int kCount>
  static CUTLASS_CONV_DEVICE void per_channel(const Arguments& args, const int (&channels)[kCount],
                                              Sum* values) {
    args.operands[kIndex].template gather<Element>(channels, values, Sum(kIndex == 0));
  }

  // One element of any operand.
  template <int kIndex>
  static CUTLASS_CONV_DEVICE Sum element(const Arguments& args, Pixel at, int channel) {
    const Operand& t = args.operands[kIndex];
    const int64_t offset = at.n * t.n + at.d * t.d + at.h * t.h + at.w * t.w + channel * t.c;
    if constexpr (kAccess<kIndex> == Access::kPerChannel) {
      Sum value;
      per_channel<kIndex>(args, {channel}, &value);
      return value;
    } else if constexpr (kAccess<kIndex> == Access::kWhole) {
      return Sum(static_cast<const Element*>(t.data)[offset]);
    } else {
      return Sum(static_cast<const typename OperandType<kIndex>::Type*>(t.data)[offset]);
    }
  }
};

// Leaves the sums as they are.
template <class Element>
struct NoEpilogue : FunctorBase<Element, 0> {
  static constexpr int kOutputs = 1, kReluOutputs = 0;

  template <class Arguments, class Values, class Load>
  static CUTLASS_CONV_DEVICE void apply(const Arguments&, Values&, Load) {}
};

// An expression that `functor.py` has generated. Bit `i` of its `kReluOutputs` says that output `i`
// still needs its ReLU, which comes free with the rounding.
template <class Expression, class Element, class... Operands>
struct CompiledEpilogue : FunctorBase<Element, Expression::kConstants, Operands...> {
  using Base = FunctorBase<Element, Expression::kConstants, Operands...>;
  using Sum = typename Base::Sum;
  static constexpr int kOutputs = Expression::kOutputs, kReluOutputs = Expression::kReluOutputs;
  static constexpr bool kMeasures = Expression::kMeasures;
  static constexpr int kNormInput = Expression::kNormInput;
  static constexpr bool kIsGradient = kNormInput >= 0;

  static CUTLASS_CONV_DEVICE Sum mean(const typename Base::Arguments& args, int image,
                                      int channel) {
    if constexpr (kIsGradient) {
      return Base::template element<Expression::kNormMean>(args, {image}, channel);
    }
    return 0;
  }

  template <int kCount, class Load>
  static CUTLASS_CONV_DEVICE void apply(const typename Base::Arguments& args,
                                        Sum (&values)[kOutputs][kCount], Load load) {
    Sum runs[Base::kSlots][kCount];
    for_each<Base::kOperands>([&](auto i) { load(i, runs[i]); });
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      Sum operands[Base::kSlots], results[kOutputs];
#pragma unroll
      for (int i = 0; i < Base::kOperands; ++i) operands[i] = runs[i][e];
      Expression::template evaluate<typename Base::Math>(values[0][e], operands, args.constants,
                                                         results);
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) values[i][e] = results[i];
    }
  }
};

// activation(sum * scale + bias + residual), with each part chosen at run time, once for a run. It
// serves plain convolutions, and named activations where nothing can be compiled. dgrad needs only
// the bias, and builds faster without the rest.
template <class Element, bool kHasActivations>
struct GeneralEpilogue : FunctorBase<Element, 1, PerChannel, PerChannel, Whole> {
  using Base = FunctorBase<Element, 1, PerChannel, PerChannel, Whole>;
  using Sum = typename Base::Sum;
  using Math = typename Base::Math;
  static constexpr bool kIsGeneral = true;
  static constexpr int kOutputs = 1, kReluOutputs = 0;

  static CUTLASS_CONV_DEVICE bool is_given(const Operand& residual) {
    return kHasActivations && residual.element_bytes;
  }

  template <int kCount, class Load>
  static CUTLASS_CONV_DEVICE void apply(const typename Base::Arguments& args,
                                        Sum (&values)[1][kCount], Load load) {
    Sum first[kCount], second[kCount];
    auto each = [&](auto function) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) values[0][e] = function(values[0][e], e);
    };
    if (args.operands[0].element_bytes || args.operands[1].element_bytes) {
      load(std::integral_constant<int, 0>{}, first);
      load(std::integral_constant<int, 1>{}, second);
      each([&](Sum y, int e) { return Math::fma(y, first[e], second[e]); });
    }
    if constexpr (kHasActivations) {
      if (is_given(args.operands[2])) {
        load(std::integral_constant<int, 2>{}, first);
        each([&](Sum y, int e) { return y + first[e]; });
      }
      if (args.activation == Activation::kNone) return;
      if (args.activation == Activation::kRelu) {
        each([](Sum y, int) { return Math::relu(y); });
      } else if (args.activation == Activation::kRelu6) {
        each([](Sum y, int) { return Math::relu6(y); });
      } else if (args.activation == Activation::kLeakyRelu) {
        each([&](Sum y, int) { return Math::leaky_relu(y, args.constants[0]); });
      } else if (args.activation == Activation::kSilu) {
        each([](Sum y, int) { return Math::silu(y); });
      } else if (args.activation == Activation::kGelu) {
        each([](Sum y, int) { return Math::gelu(y); });
      } else {
        each([](Sum y, int) { return Math::hardswish(y); });
      }
    }
  }
};

#ifdef __CUDACC__

// Adjacent elements as registers hold them: 16-bit ones in pairs.
template <class Element, int kCount>
using Packed = std::conditional_t<sizeof(Element) == 2 && kCount % 2 == 0,
                                  Vector<uint32_t, (kCount + 1) / 2>, Vector<Element, kCount>>;

template <class Element, int kCount, class Sum>
CUTLASS_CONV_DEVICE void widen_run(const Packed<Element, kCount>& run, Sum* values) {
#pragma unroll
  for (int e = 0; e < kCount; ++e) {
    if constexpr (sizeof(Element) != 2 || kCount % 2) {
      values[e] = Sum(run.at[e]);
    } else if constexpr (std::is_same_v<Element, __half>) {
      values[e] = __half2float(__ushort_as_half(run.at[e / 2] >> e % 2 * 16));
    } else {
      values[e] = __uint_as_float(e % 2 ? run.at[e / 2] & 0xffff0000 : run.at[e / 2] << 16);
    }
  }
}

// Adjacent results of one output, in the output's type.
template <class Functor, int kOutput, int kCount, class Element = typename Functor::Element>
CUTLASS_CONV_DEVICE Packed<Element, kCount> round_run(const typename Functor::Sum* values) {
  constexpr bool kHasRelu = Functor::kReluOutputs >> kOutput & 1;
  auto at = [&](int e) { return kHasRelu ? Functor::Math::relu(values[e]) : values[e]; };
  Packed<Element, kCount> run;
  if constexpr (sizeof(Element) > 2 || kCount % 2) {
#pragma unroll
    for (int e = 0; e < kCount; ++e) run.at[e] = Element(at(e));
  } else {
#pragma unroll
    for (int e = 0; e < kCount; e += 2) {
      uint32_t& pair = run.at[e / 2];
      constexpr bool kIsHalf = std::is_same_v<Element, __half>;
#if __CUDA_ARCH__ >= 800
      if constexpr (kHasRelu && kIsHalf) {
        asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(values[e]), "f"(values[e + 1]));
        continue;
      } else if constexpr (kHasRelu) {
        asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(values[e]), "f"(values[e + 1]));
        continue;
      }
#endif
      if constexpr (kIsHalf) {
        const __half2 rounded = __floats2half2_rn(at(e), at(e + 1));
        pair = reinterpret_cast<const uint32_t&>(rounded);
      } else {
        const __nv_bfloat162 rounded = __floats2bfloat162_rn(at(e), at(e + 1));
        pair = reinterpret_cast<const uint32_t&>(rounded);
      }
    }
  }
  return run;
}

#endif

}  // namespace cutlass_conv
