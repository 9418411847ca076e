// Combines the slots of `common/moments.h`, always in the same order: into fewer slots, or into the
// mean and the variance of each group of channels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/entry.h"
#include "common/moments.h"

namespace cutlass_conv::pointwise {

template <class Sum>
struct MergeParams {
  Slots<Sum> from;
  Slots<Sum> to;  // if it has data, each part of the slots becomes one of these
  Sum* result;    // or else each channel gets its group's mean here, and its variance after that
  int64_t image_stride, variance_at;
  int64_t inverts;  // the variance is given as 1 / sqrt(variance + eps)
  Sum eps, momentum;
  void* running_mean;  // a batch norm's, or null
  void* running_variance;
  Divisor members;  // of a group
  int64_t groups;
  Divisor tiles, parts;  // digits of the block index, fastest first; the rest is the image
  int64_t lanes_log2;    // threads along the groups; the others share each group's slots
};

template <class Sum, class Running, int kThreads>
struct Merge {
  using Params = MergeParams<Sum>;

  static CUTLASS_CONV_DEVICE Moments<Sum> gather(const Params& p, int image, int group, int first,
                                                 int step) {
    const int members = p.members.value;
    auto mean_and_squares = [&](int slot, int member) {
      return p.from.pair(image, slot, group * members + member);
    };
    // The first slot of an image is never empty.
    auto sums = ShiftedSums<Sum>::around(mean_and_squares(0, 0).at[0]);
    Sum total = 0;
#pragma unroll 4
    for (int i = first; i < int(p.from.slots) * members; i += step) {
      int slot = i;
      const int member = p.members.divmod(slot);
      const Sum count = p.from.at(image, slot)[p.from.count_at];
      if (count == 0) continue;
      const auto own = mean_and_squares(slot, member);
      const Sum delta = own.at[0] - sums.pivot;
      total += count, sums.sum += count * delta, sums.squares += own.at[1] + count * delta * delta;
    }
    return total == 0 ? Moments<Sum>{} : sums.moments(total);
  }

  static CUTLASS_CONV_DEVICE void follow(const Params& p, void* running, int channel, Sum value) {
    Running& kept = static_cast<Running*>(running)[channel];
    kept = Running(fma(p.momentum, value, (1 - p.momentum) * Sum(kept)));
  }

  static CUTLASS_CONV_DEVICE void run(const Params& p) {
    const int lanes = 1 << int(p.lanes_log2), depth = kThreads >> int(p.lanes_log2);
    const int lane = threadIdx.x & (lanes - 1), level = threadIdx.x >> int(p.lanes_log2);
    int image = blockIdx.x;
    const int group = p.tiles.divmod(image) * lanes + lane, part = p.parts.divmod(image);
    const bool is_live = group < int(p.groups);
    Moments<Sum> own{};
    if (is_live) own = gather(p, image, group, part * depth + level, int(p.parts.value) * depth);

    // Each round, the lower half of the levels takes in the upper half.
    Moments<Sum>* shared = dynamic_shared<Moments<Sum>>();
    shared[threadIdx.x] = own;
    __syncthreads();
    for (int half = depth / 2; half > 0; half /= 2) {
      if (level < half) {
        own.merge(shared[threadIdx.x + half * lanes]);
        shared[threadIdx.x] = own;
      }
      __syncthreads();
    }

    if (!is_live) return;
    own = shared[lane];
    if (p.to.data) {
      if (level == 0) p.to.put(image, part, group, own.count, {own.mean, own.squares});
      return;
    }
    const int members = p.members.value;
    Sum* result = p.result + image * p.image_stride + group * members;
    const Sum variance = own.squares / own.count;
    for (int member = level; member < members; member += depth) {
      result[member] = own.mean;
      result[member + p.variance_at] = p.inverts ? 1 / sqrt(variance + p.eps) : variance;
    }
    if (p.running_mean && level == 0) {
      follow(p, p.running_mean, group, own.mean);
      follow(p, p.running_variance, group, own.squares / (own.count - 1));
    }
  }
};

}  // namespace cutlass_conv::pointwise
