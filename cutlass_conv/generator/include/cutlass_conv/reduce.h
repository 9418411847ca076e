// Sums a strided tensor over some of its axes, always in the same order. It finishes wgrad's split
// reduction, and makes the bias gradient.
#pragma once

#include "cutlass_conv/entry.h"
#include "cutlass_conv/walk.h"

namespace cutlass_conv {

template <class From, class Sum, class To, int kThreads>
struct Reduce {
  struct Params {
    const From* from;
    To* to;
    Walk<6> kept;
    Walk<3> summed;
    Divisor tiles;      // along the kept axes; the rest of the block index is the slice
    Word slices;        // shares of the summed axes, each with a result of its own
    Word slice_stride;  // between those results
    Word lanes_log2;    // threads along the kept axes; the others share the summed ones
    Word is_aligned;    // for 16-byte loads along the fastest kept axis
  };

  template <int kCount>
  static CUTLASS_CONV_DEVICE void sum(const Params& p) {
    int slice = blockIdx.x;
    const int lanes = 1 << int(p.lanes_log2), depth = kThreads >> int(p.lanes_log2);
    const int lane = threadIdx.x & (lanes - 1), level = threadIdx.x >> int(p.lanes_log2);
    const int index = (p.tiles.peel(slice) * lanes + lane) * kCount;
    const bool is_live = index < int(p.kept.count);
    const Place place = p.kept.at(index);

    Sum sums[kCount] = {};
    if (is_live) {
#pragma unroll 4
      for (int i = slice * depth + level; i < int(p.summed.count); i += int(p.slices) * depth) {
        const From* from = p.from + place.from + p.summed.at(i).from;
        const auto run = *reinterpret_cast<const Vector<From, kCount>*>(from);
#pragma unroll
        for (int e = 0; e < kCount; ++e) sums[e] += Sum(run.at[e]);
      }
    }

    // Each round, the upper half of the levels hands its sums to the lower half.
    Sum* shared = dynamic_shared<Sum>() + threadIdx.x;
    for (int half = depth / 2; half > 0; half /= 2) {
      if (level >= half && level < 2 * half) {
#pragma unroll
        for (int e = 0; e < kCount; ++e) shared[e * kThreads] = sums[e];
      }
      __syncthreads();
      if (level < half) {
#pragma unroll
        for (int e = 0; e < kCount; ++e) sums[e] += shared[e * kThreads + half * lanes];
      }
    }

    if (is_live && level == 0) {
      To* to = p.to + slice * p.slice_stride + place.to;
#pragma unroll
      for (int e = 0; e < kCount; ++e) to[e * p.kept.digits[0].to] = To(sums[e]);
    }
  }

  static CUTLASS_CONV_DEVICE void run(const Params& p) {
    if (p.is_aligned) {
      sum<16 / sizeof(From)>(p);
    } else {
      sum<1>(p);
    }
  }
};

}  // namespace cutlass_conv
