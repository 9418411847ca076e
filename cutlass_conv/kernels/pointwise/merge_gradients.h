// Adds up slots of `GradientSums`, always in the same order: into fewer slots, or into the
// gradients of a norm's gain and bias, and the `slope` and `offset` in that of its input:
//
//   gradient * gain * rstd + (input - mean) * slope + offset
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/entry.h"
#include "common/moments.h"

namespace cutlass_conv::pointwise {

template <class Sum>
struct MergeGradientsParams {
  Slots<Sum> from;
  // Each part of the slots becomes one of these. The last launch has one part, and leaves in it
  // each image's share of the bias's gradient and of the gain's.
  Slots<Sum> to;
  Sum* result;  // in the last launch: the slopes, and after them the offsets
  int64_t image_stride, offsets_at;
  const Sum* rstd;
  int64_t rstd_stride;  // from image to image
  const void* gain;     // or null
  void* gain_gradient;  // null unless one image's share is all of it
  void* bias_gradient;
  Sum share;  // 1 / the values of a group
  int64_t channels, members;
  int64_t span;          // the channels of a block: whole groups
  Divisor tiles, parts;  // digits of the block index, fastest first; the rest is the image
  int64_t lanes_log2;    // threads along the channels; the others share each channel's slots
};

template <class Sum, class Parameter, int kThreads>
struct MergeGradients {
  using Params = MergeGradientsParams<Sum>;
  using Pair = Vector<Sum, 2>;

  static CUTLASS_CONV_DEVICE void add(Pair& total, Pair more) {
    total.at[0] += more.at[0], total.at[1] += more.at[1];
  }

  // The block's first `lanes` threads get the sums of their channels.
  static CUTLASS_CONV_DEVICE Pair gather(const Params& p, int image, int part, int channel,
                                         bool is_live) {
    const int lanes = 1 << int(p.lanes_log2), depth = kThreads >> int(p.lanes_log2);
    const int level = threadIdx.x >> int(p.lanes_log2), slots = is_live ? int(p.from.slots) : 0;
    Pair own{};
#pragma unroll 4
    for (int slot = part * depth + level; slot < slots; slot += int(p.parts.value) * depth) {
      if (p.from.at(image, slot)[p.from.count_at] != 0) add(own, p.from.pair(image, slot, channel));
    }
    // Each round, the upper half of the levels hands its sums to the lower half.
    Pair* shared = dynamic_shared<Pair>() + threadIdx.x;
    for (int half = depth / 2; half > 0; half /= 2) {
      if (level >= half && level < 2 * half) *shared = own;
      __syncthreads();
      if (level < half) add(own, shared[half * lanes]);
    }
    return own;
  }

  // By one warp.
  static CUTLASS_CONV_DEVICE void finish_group(const Params& p, int image, int first) {
    const int end = first + int(p.members);
    Pair total{};
    for (int channel = first + threadIdx.x % 32; channel < end; channel += 32) {
      const Sum gain = p.gain ? Sum(static_cast<const Parameter*>(p.gain)[channel]) : 1;
      const Pair own = p.to.pair(image, 0, channel);
      add(total, {own.at[0] * gain, own.at[1] * gain});
    }
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      add(total,
          {__shfl_xor_sync(~0u, total.at[0], step), __shfl_xor_sync(~0u, total.at[1], step)});
    }
    const Sum rstd = p.rstd[image * p.rstd_stride + first];
    Sum* result = p.result + image * p.image_stride;
    for (int channel = first + threadIdx.x % 32; channel < end; channel += 32) {
      result[channel] = -total.at[1] * p.share * rstd * rstd;
      result[channel + p.offsets_at] = -total.at[0] * p.share * rstd;
    }
  }

  static CUTLASS_CONV_DEVICE void run(const Params& p) {
    const int lanes = 1 << int(p.lanes_log2), members = p.members;
    int image = blockIdx.x;
    const int first = p.tiles.divmod(image) * int(p.span), part = p.parts.divmod(image);
    const int end = min(first + int(p.span), int(p.channels));
#pragma unroll 1
    for (int start = first; start < end; start += lanes) {
      const int channel = start + (threadIdx.x & (lanes - 1));
      Pair own = gather(p, image, part, channel, channel < end);
      if (threadIdx.x < lanes && channel < end) {
        if (p.result) own.at[1] *= p.rstd[image * p.rstd_stride + channel];
        p.to.put(image, part, channel, 1, own);
        if (p.bias_gradient) static_cast<Parameter*>(p.bias_gradient)[channel] = own.at[0];
        if (p.gain_gradient) static_cast<Parameter*>(p.gain_gradient)[channel] = own.at[1];
      }
      __syncthreads();
    }
    if (!p.result) return;
#pragma unroll 1
    for (int start = first + threadIdx.x / 32 * members; start < end;
         start += kThreads / 32 * members) {
      finish_group(p, image, start);
    }
  }
};

}  // namespace cutlass_conv::pointwise
