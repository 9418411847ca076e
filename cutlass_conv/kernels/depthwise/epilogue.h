// The epilogue of depthwise fprop and dgrad. A lane holds a few channels of a whole strip, and
// stores them straight from its registers: its team fills 64 adjacent bytes of each pixel.
#pragma once

#include "common/epilogue.h"
#include "common/predicated.h"
#include "depthwise/tile.h"

namespace cutlass_conv::depthwise {

struct Target {
  Tensor tensor;
  int64_t channels;  // less any padding
  Divisor fold;      // in dgrad, so many adjacent sums make one channel
  Track rows, columns;
};

// A lane's channels of `kColumns` pixels of a row.
template <class Functor, int kColumns>
class RowEpilogue {
  using Element = typename Functor::Element;
  using S = Slab<Element>;
  using Sum = typename S::Sum;
  using Run = Packed<Element, S::kPack>;

  // The pixels that the functor gets at once. Many operands leave registers for only one.
  static constexpr int kPerRun =
      Functor::kOperands - Functor::count(Access::kPerChannel) > 1 ? 1 : kColumns;

  const Target& target_;
  const typename Functor::Arguments& args_;
  const int channel_;  // this lane's first
  Sum per_channel_[Functor::kSlots][S::kPack];
  // Of all that this lane has written, if the functor measures.
  mutable std::conditional_t<Functor::kIsGradient, GradientSums<Sum>, ShiftedSums<Sum>>
      measured_[S::kPack];
  mutable int count_ = 0;

  CUTLASS_CONV_DEVICE void measure(const Run& run, const Sum* norm_input, int image) const {
    Sum values[S::kPack];
    widen_run<Element, S::kPack>(run, values);
#pragma unroll
    for (int e = 0; e < S::kPack; ++e) {
      if constexpr (Functor::kIsGradient) {
        if (count_ == 0) measured_[e] = {Functor::mean(args_, image, channel_ + e), 0, 0};
        measured_[e].add(values[e], norm_input[e]);
      } else {
        if (count_ == 0) measured_[e] = ShiftedSums<Sum>::around(values[e]);
        measured_[e].add(values[e]);
      }
    }
    ++count_;
  }

  // `kPerRun` pixels of one row, from `at` on.
  CUTLASS_CONV_DEVICE void finish_run(const Sum* sums, Pixel at) const {
    const int step = target_.columns.step;
    auto exists = [&](int pixel) { return target_.columns.holds(at.w + pixel * step); };
    auto address = [&](const auto& t, int pixel) {
      const uint32_t first = at.offset(t) + channel_;
      return static_cast<Element*>(const_cast<void*>(t.data)) +
             (first + pixel * step * uint32_t(t.w));
    };

    Sum values[Functor::kOutputs][kPerRun * S::kPack], norm_input[kPerRun * S::kPack];
#pragma unroll
    for (int i = 0; i < kPerRun * S::kPack; ++i) values[0][i] = sums[i];
    Functor::apply(args_, values, [&](auto i, Sum* run) {
#pragma unroll
      for (int value = 0; value < kPerRun * S::kPack; ++value) {
        const int pixel = value / S::kPack, e = value % S::kPack;
        if constexpr (Functor::template kAccess<i> == Access::kPerChannel) {
          run[value] = per_channel_[i][e];
        } else if constexpr (Functor::template kAccess<i> == Access::kStrided) {
          const bool is_inside = exists(pixel) && channel_ + e < int(target_.channels);
          const Pixel own{at.n, at.d, at.h, at.w + pixel * step};
          run[value] = is_inside ? Functor::template element<i>(args_, own, channel_ + e) : 0;
        } else if (e == 0) {
          Run loaded;
          load_if(exists(pixel), address(args_.operands[i], pixel), loaded);
          widen_run<Element, S::kPack>(loaded, run + value);
        }
        if constexpr (i == Functor::kNormInput) norm_input[value] = run[value];
      }
    });
    for_each<Functor::kOutputs>([&](auto i) {
#pragma unroll
      for (int pixel = 0; pixel < kPerRun; ++pixel) {
        const Run run = round_run<Functor, i, S::kPack>(values[i] + pixel * S::kPack);
        store_if(exists(pixel), address(i ? args_.second_output : target_.tensor, pixel), run);
        if (Functor::kMeasures && i == 0 && exists(pixel)) {
          measure(run, norm_input + pixel * S::kPack, at.n);
        }
      }
    });
  }

 public:
  CUTLASS_CONV_DEVICE RowEpilogue(const Target& target, const typename Functor::Arguments& args,
                                  int channel)
      : target_(target), args_(args), channel_(channel) {
    int channels[S::kPack];
#pragma unroll
    for (int e = 0; e < S::kPack; ++e) channels[e] = min(channel_ + e, int(target.channels) - 1);
    for_each<Functor::kOperands>([&](auto i) {
      if constexpr (Functor::template kAccess<i> == Access::kPerChannel) {
        Functor::template per_channel<i>(args, channels, per_channel_[i]);
      }
    });
  }

  CUTLASS_CONV_DEVICE void write(const Sum* sums, Pixel at) const {
#pragma unroll
    for (int column = 0; column < kColumns; column += kPerRun) {
      const int w = at.w + column * int(target_.columns.step);
      finish_run(sums + column * S::kPack, {at.n, at.d, at.h, w});
    }
  }

  CUTLASS_CONV_DEVICE void put_moments(int image, int slot) const {
#pragma unroll
    for (int e = 0; e < S::kPack; ++e) {
      args_.moments.put(image, slot, channel_ + e, count_, measured_[e].for_slot(count_));
    }
  }
};

template <class Functor, bool kIsDgrad>
class StripEpilogue {
  using S = Slab<typename Functor::Element>;
  using Sum = typename S::Sum;
  using Sums = typename S::Sums;

  static constexpr int kValues = kStripRows * kStripColumns * S::kPack;

  const Target& target_;
  const int channel_;  // this lane's first
  const bool has_channels_;
  const RowEpilogue<Functor, kStripColumns> rows_;

  CUTLASS_CONV_DEVICE int folded(int sum) const {
    return kIsDgrad ? target_.fold.quotient(sum) : sum;
  }
  static CUTLASS_CONV_DEVICE int lane() { return threadIdx.x % S::kLanes; }

  // Adds up the members of each group, through shared memory. The first lanes get the totals.
  CUTLASS_CONV_DEVICE void fold(Sum* values) const {
    const int members = target_.fold.value;
    const int stash = threadIdx.x / S::kLanes * kStripColumns * S::kSumBytes;
    const int first = has_channels_ ? lane() * S::kPack * members : 0;
#pragma unroll
    for (int row = 0; row < kStripRows; ++row) {
      Sum* own = values + row * kStripColumns * S::kPack;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kStripColumns * S::kPack; ++i) {
        const int sum = lane() * S::kPack + i % S::kPack;
        shared_at<Sum>(stash + i / S::kPack * S::kSumBytes + sum * sizeof(Sum)) = own[i];
        own[i] = 0;
      }
      __syncwarp();
#pragma unroll 1
      for (int member = 0; member < members; ++member) {
#pragma unroll
        for (int i = 0; i < kStripColumns * S::kPack; ++i) {
          const int sum = first + i % S::kPack * members + member;
          own[i] += shared_at<Sum>(stash + i / S::kPack * S::kSumBytes + sum * sizeof(Sum));
        }
      }
    }
  }

 public:
  // The slab has `width` sums, from `slab_channel` on.
  CUTLASS_CONV_DEVICE StripEpilogue(const Target& target, const typename Functor::Arguments& args,
                                    int slab_channel, int width)
      : target_(target),
        channel_(folded(slab_channel) + lane() * S::kPack),
        has_channels_(lane() * S::kPack < folded(width) && channel_ < int(target.channels)),
        rows_(target, args, channel_) {}

  // Stores the first `height` rows of a strip that starts at `at`. Whole warps call this.
  CUTLASS_CONV_DEVICE void write(const Sums (&sums)[kStripRows][kStripColumns], Pixel at,
                                 int height) const {
    Sum strip[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      strip[i] = sums[i / S::kPack / kStripColumns][i / S::kPack % kStripColumns].at[i % S::kPack];
    }
    if (kIsDgrad && target_.fold.value > 1) fold(strip);
    if (!has_channels_) return;
#pragma unroll
    for (int row = 0; row < kStripRows; ++row, at.h += int(target_.rows.step)) {
      if (row >= height || !target_.rows.holds(at.h)) continue;
      rows_.write(strip + row * kStripColumns * S::kPack, at);
    }
  }
};

}  // namespace cutlass_conv::depthwise
