// The moments of a tensor, or its `GradientSums`, where no convolution took them while writing it.
#pragma once

#include "common/entry.h"
#include "common/epilogue.h"
#include "common/predicated.h"

namespace cutlass_conv::pointwise {

template <class Sum>
struct MeasureParams {
  Tensor source, norm_input;  // in aligned runs of 16 bytes
  Operand mean;               // of the norm's input, in the type of the sums
  Divisor columns, rows, frames;
  int64_t images, channels;
  Divisor sectors;  // of a pixel: the fastest digit of a warp's number; the rest is its tile
  Slots<Sum> slots;
};

template <class Element, bool kIsGradient, int kThreads, int kRows>
struct Measure {
  using Sum = typename NoEpilogue<Element>::Sum;
  using Params = MeasureParams<Sum>;
  static constexpr int kWidth = 16 / sizeof(Element);

  static CUTLASS_CONV_DEVICE Pixel pixel_at(const Params& p, int row) {
    const int w = p.columns.divmod(row), h = p.rows.divmod(row), d = p.frames.divmod(row);
    return {row, d, h, w};
  }

  static CUTLASS_CONV_DEVICE void load(const Tensor& t, Pixel at, int channel, Sum* values) {
    const Element* from = static_cast<const Element*>(t.data) + channel;
    Packed<Element, kWidth> run;
    load_if(true, from + at.n * t.n + at.d * t.d + at.h * t.h + at.w * t.w, run);
    widen_run<Element, kWidth>(run, values);
  }

  static CUTLASS_CONV_DEVICE void run(const Params& p) {
    int tile = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
    const int channel = (p.sectors.divmod(tile) * 2 + threadIdx.x % 2) * kWidth;
    const int channels = p.channels, first = tile * kRows;
    const int pixels = int(p.columns.value) * int(p.rows.value) * int(p.frames.value);
    const TileRows rows{first, pixel_at(p, first).n, pixels, int(p.images)};
    const int loaded = channel - (channel < channels ? 0 : kWidth);
    measure_tile<kRows, 2, kWidth, 1, kIsGradient>(
        p.slots, rows, channel, channels,
        [&](int row, Sum* values) {
          const Pixel at = pixel_at(p, first + row);
          load(p.source, at, loaded, values);
          if constexpr (kIsGradient) load(p.norm_input, at, loaded, values + kWidth);
        },
        [&](int n, int c) {
          return static_cast<const Sum*>(p.mean.data)[n * p.mean.n + c * p.mean.c];
        });
  }
};

}  // namespace cutlass_conv::pointwise
