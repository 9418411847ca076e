// The bias gradient from dY as it lies in shared memory for wgrad: 64 swizzled rows of 128 bytes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/arguments.h"
#include "cute/arch/copy_sm75.hpp"
#include "cute/arch/mma_sm80.hpp"

namespace cutlass_conv {

// One warp sums 16 channels from `first` on over the 64 pixels, by multiplying them with ones. Lane
// `i` gets channels `first + i / 4` and the eighth after it. Rows are pixels, or else channels.
template <class Element, bool kIsPlanar = false>
CUTLASS_CONV_DEVICE Vector<float, 2> sum_pixels(const char* subtile, int first) {
  constexpr bool kIsHalf = std::is_same_v<Element, __half>;
  using Mma = std::conditional_t<kIsHalf, cute::SM80_16x8x16_F32F16F16F32_TN,
                                 cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  using Load = std::conditional_t<kIsPlanar, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
  const uint32_t ones = kIsHalf ? 0x3c003c00 : 0x3f803f80;
  const int lane = threadIdx.x % 32, channel = first + lane / 8 % 2 * 8;
  Vector<float, 2> sums{};
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int pixel = 16 * step + lane / 16 * 8;
    const int row = (kIsPlanar ? channel : pixel) + lane % 8;
    const int byte = 2 * (kIsPlanar ? pixel : channel) ^ lane % 8 * 16;
    uint32_t a[4];
    Load::copy(*reinterpret_cast<const cute::uint128_t*>(subtile + row * 128 + byte), a[0], a[1],
               a[2], a[3]);
    float d[4];  // from zero, so that no product waits for another
    Mma::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], ones, ones, 0, 0, 0, 0);
    sums.at[0] += d[0], sums.at[1] += d[2];
  }
  return sums;
}

}  // namespace cutlass_conv
