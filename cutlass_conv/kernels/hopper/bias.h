// The bias gradient of wgrad. A spare warp of the producer's warpgroup joins the pipeline as one
// more consumer, and sums dY in the stages. The tiles that have the same channels take turns.
#pragma once

#include "common/pixel_sums.h"
#include "hopper/tiles.h"

namespace cutlass_conv::hopper {

// Of up to `kSubtiles` of dY. A lane keeps two channels of each.
template <class Element, int kSubtiles>
class BiasSums {
  float sums_[kSubtiles][2] = {};

 public:
  // `channels` is how many there are from the first subtile on.
  template <bool kIsPlanar>
  CUTLASS_CONV_DEVICE void add(const char* stage, int channels) {
#pragma unroll
    for (int i = 0; i < kSubtiles; ++i) {
      if (i * kSubtileRows >= channels) break;
#pragma unroll 1
      for (int quarter = 0; quarter < 4; ++quarter) {
        const auto pair = sum_pixels<Element, kIsPlanar>(stage + i * kSubtileBytes, 16 * quarter);
        if (threadIdx.x % 4 == quarter) sums_[i][0] += pair.at[0], sums_[i][1] += pair.at[1];
      }
    }
  }

  CUTLASS_CONV_DEVICE void write(float* to, int channels) const {
#pragma unroll
    for (int i = 0; i < 2 * kSubtiles; ++i) {
      const int lane = threadIdx.x % 32;
      const int channel = i / 2 * kSubtileRows + lane % 4 * 16 + lane / 4 + i % 2 * 8;
      if (channel < channels) to[channel] = sums_[i / 2][i % 2];
    }
  }
};

}  // namespace cutlass_conv::hopper
