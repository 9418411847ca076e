// Means and variances over pixels. Whoever measures some pixels of an image writes their moments to
// a slot of its own, and `pointwise/merge.h` combines the slots in a fixed order. Squares are of
// differences from a value near the mean, so a large mean cancels nothing.
//
// A norm's backward pass takes its two sums in the same way, for `pointwise/merge_gradients.h`.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/arguments.h"

namespace cutlass_conv {

// `squares` is the sum of the squared differences from the mean.
template <class Sum>
struct Moments {
  Sum count, mean, squares;

  // Chan's formula.
  CUTLASS_CONV_DEVICE void merge(const Moments& other) {
    if (other.count == 0) return;
    const Sum delta = other.mean - mean, share = other.count / (count + other.count);
    squares += other.squares + delta * (count * share) * delta;
    mean = fabs(delta) < Sum(INFINITY) ? fma(delta, share, mean) : mean + other.mean;
    count += other.count;
  }
};

// Sums of differences from a pivot, which is one of the values.
template <class Sum>
struct ShiftedSums {
  Sum pivot, sum, squares;

  static CUTLASS_CONV_DEVICE ShiftedSums around(Sum value) {
    return {fabs(value) < Sum(INFINITY) ? value : 0, 0, 0};
  }
  CUTLASS_CONV_DEVICE void add(Sum value) {
    sum += value - pivot;
    squares = fma(value - pivot, value - pivot, squares);
  }
  CUTLASS_CONV_DEVICE Moments<Sum> moments(Sum count) const {
    const Sum shift = sum * (1 / count), centered = fma(-shift, sum, squares);
    return {count, pivot + shift, centered < 0 ? 0 : centered};
  }
  CUTLASS_CONV_DEVICE Vector<Sum, 2> for_slot(Sum count) const {
    const Moments<Sum> own = moments(count);
    return {own.mean, own.squares};
  }
};

// Of a gradient, and of its products with a norm's input less that input's mean.
template <class Sum>
struct GradientSums {
  Sum mean, sum, products;

  CUTLASS_CONV_DEVICE void add(Sum gradient, Sum input) {
    sum += gradient;
    products = fma(gradient, input - mean, products);
  }
  CUTLASS_CONV_DEVICE Vector<Sum, 2> for_slot(Sum) const { return {sum, products}; }
};

// A slot holds two values for each channel, and at `count_at` its number of pixels. They are the
// mean and the squares, or else the sum and the products.
template <class Sum>
struct Slots {
  Sum* data;
  int64_t image_stride;  // 0 if the batch counts as one image
  int64_t slot_stride, count_at;
  int64_t slots;  // of each image

  CUTLASS_CONV_DEVICE Sum* at(int image, int slot) const {
    return data + image * image_stride + slot * slot_stride;
  }
  CUTLASS_CONV_DEVICE Vector<Sum, 2>& pair(int image, int slot, int channel) const {
    return reinterpret_cast<Vector<Sum, 2>*>(at(image, slot))[channel];
  }
  CUTLASS_CONV_DEVICE void put(int image, int slot, int channel, Sum count,
                               Vector<Sum, 2> values) const {
    pair(image, slot, channel) = values;
    if (channel == 0) at(image, slot)[count_at] = count;
  }
};

#ifdef __CUDACC__

// The rows of a tile stand for the pixels in order, running on from image to image.
struct TileRows {
  int first, image;    // the tile's first row, and that row's image
  int pixels, images;  // in an image, and in all
  int first_slot = 0;
};

// One warp measures a tile's `kRows` rows, with a slot for each image that has pixels in it.
// `kLanes` adjacent lanes have `kWidth` channels each, of which `load(row, values)` fetches this
// lane's. The lanes of one load read rows that lie `kRowGap` apart.
//
// If `kIsGradient` it takes `GradientSums`. `load` then puts the norm's input after the gradient,
// and `mean(image, channel)` gives that input's mean.
template <int kRows, int kLanes, int kWidth, int kRowGap, bool kIsGradient, class Sum, class Load,
          class Mean>
CUTLASS_CONV_DEVICE void measure_tile(const Slots<Sum>& out, TileRows tile, int channel,
                                      int channels, Load load, Mean mean) {
  constexpr int kLevels = 32 / kLanes;
  const int level = threadIdx.x % 32 / kLanes;
  if (out.image_stride == 0) {
    tile.pixels *= tile.images;
    tile.image = tile.image >= tile.images, tile.images = 1;
  }
#pragma unroll 1
  for (int n = tile.image; n < tile.images && n * tile.pixels < tile.first + kRows; ++n) {
    const int start = n * tile.pixels - tile.first;
    const int begin = max(start, 0), count = min(start + tile.pixels, kRows) - begin;
    Sum values[kWidth * (1 + kIsGradient)];
    std::conditional_t<kIsGradient, GradientSums<Sum>, ShiftedSums<Sum>> sums[kWidth];
    if constexpr (!kIsGradient) load(begin, values);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if constexpr (kIsGradient) {
        sums[e] = {mean(n, min(channel + e, channels - 1)), 0, 0};
      } else {
        sums[e] = ShiftedSums<Sum>::around(values[e]);
      }
    }
    auto add_rows = [&](auto is_whole) {
      constexpr int kUnroll = decltype(is_whole)::value ? 16 / (1 + kIsGradient) : kRowGap;
#pragma unroll kUnroll
      for (int i = 0; i < kRows / kLevels; ++i) {
        const int row = (i / kRowGap * kLevels + level) * kRowGap + i % kRowGap;
        if (!is_whole && uint32_t(row - begin) >= uint32_t(count)) continue;
        load(row, values);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          if constexpr (kIsGradient) {
            sums[e].add(values[e], values[kWidth + e]);
          } else {
            sums[e].add(values[e]);
          }
        }
      }
    };
    count == kRows ? add_rows(std::true_type{}) : add_rows(std::false_type{});

#pragma unroll
    for (int step = kLanes; step < 32; step *= 2) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        auto& [_, first, second] = sums[e];
        first += __shfl_xor_sync(~0u, first, step);
        second += __shfl_xor_sync(~0u, second, step);
      }
    }
    const int slot = tile.first / kRows - n * tile.pixels / kRows;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (level == 0 && channel + e < channels) {
        out.put(n, tile.first_slot + slot, channel + e, count, sums[e].for_slot(count));
      }
    }
    // An image that meets fewer tiles than others do has slots to spare.
    if (level == 0 && channel == 0 && start + tile.pixels <= kRows) {
#pragma unroll 1
      for (int i = slot + 1; i < int(out.slots); ++i) {
        out.at(n, tile.first_slot + i)[out.count_at] = 0;
      }
    }
  }
}

#endif

}  // namespace cutlass_conv
