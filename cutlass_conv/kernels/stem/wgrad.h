// A stem's wgrad. A block keeps the sums of 64 taps by 64 filters in registers, over one split-K
// partition of the patches. B is a patch of dY. A is gathered from the window: each thread has one
// tap of every 32, and its four channels fill two rows of two products. `Unit` loads dY and
// multiplies: see `wgmma.h` and `mma_sync.h`.
#pragma once

#include "common/pixel_sums.h"
#include "stem/window.h"

namespace cutlass_conv::stem {

template <class Gradient>
struct WgradParams {
  Gradient dy;
  Patches pixels;
  Window window;
  Divisor columns, rows;  // digits of the block index, for filters and taps; then the partition
  int64_t patches, partitions;
  float* partials;  // by partition, tap, channel and filter
  float* bias;      // the sums of dY by partition and filter, or null
  int64_t filters;  // a multiple of 8
};

template <class Unit, class Element, int kWindowStart>
struct Wgrad {
  using Params = WgradParams<typename Unit::Gradient>;
  static constexpr int kTapsPerGroup = 32, kGroups = 2;

  struct Storage {
    char dy[2][kSubtileBytes];
    int addresses[kSide];  // in the window, of each pixel of the patch
    typename Unit::Loader loader;
  };
  static_assert(sizeof(Storage) <= kWindowStart);

  static CUTLASS_CONV_DEVICE void multiply(const Params& p, const Storage& shared, int slot,
                                           int offset, float (&sums)[2][32]) {
    uint32_t a[kSteps][2][4];
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const auto pair =
          reinterpret_cast<const Vector<int, 2>&>(shared.addresses[8 * i + threadIdx.x % 4 * 2]);
      const Cell first = p.window.read(pair.at[0], offset);
      const Cell second = p.window.read(pair.at[1], offset);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        a[i / 2][m][i % 2 * 2] = __byte_perm(first.at[m], second.at[m], 0x5410);
        a[i / 2][m][i % 2 * 2 + 1] = __byte_perm(first.at[m], second.at[m], 0x7632);
      }
    }
    Unit::template multiply<true>(sums, a, slot * kSubtileBytes);
  }

  static CUTLASS_CONV_DEVICE void write(const Params& p, int partition, int tap, int column,
                                        const float (&sums)[2][32]) {
    const int filters = p.filters, channels = p.window.channels;
    column += threadIdx.x % 4 * 2;
    float* to = p.partials + (partition * p.window.taps + tap) * channels * filters + column;
#pragma unroll
    for (int c = 0; c < kCellChannels; ++c) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* pair = sums[c / 2] + 4 * i + c % 2 * 2;
        if (tap < int(p.window.taps) && c < channels && column + 8 * i < filters) {
          reinterpret_cast<Vector<float, 2>&>(to[c * filters + 8 * i]) = {pair[0], pair[1]};
        }
      }
    }
  }

  static CUTLASS_CONV_DEVICE void run(const Params& p) {
    Storage& shared = shared_at<Storage>(0);
    const int thread = threadIdx.x;
    int partition = blockIdx.x;
    const int column = p.columns.divmod(partition) * kSide;
    const int first_tap = p.rows.divmod(partition) * kGroups * kTapsPerGroup;
    shared.loader.initialize();
    p.window.initialize();

    Window::Batch batch;
    Pixel corner;
    auto fetch = [&](int patch, int slot) {
      corner = p.pixels.at(patch * kSide);
      shared.loader.load(p, slot, corner, column);
      p.window.fetch(batch, corner);
    };
    __syncthreads();
    fetch(partition, 0);

    const int tap = first_tap + thread / 4;
    const int offsets[] = {p.window.offset_of(tap), p.window.offset_of(tap + kTapsPerGroup)};
    const int row = p.pixels.row_of(thread), place = p.pixels.column_of(thread);
    const bool sums_bias = p.bias && first_tap == 0;
    float sums[kGroups][2][32] = {}, bias[2] = {};
    for (int patch = partition, turn = 0; patch < int(p.patches); ++turn) {
      p.window.fill(batch, corner);
      if (thread < kSide) {
        const bool exists = p.pixels.holds({0, 0, corner.h + row, corner.w + place});
        shared.addresses[thread] = exists ? p.window.address_of(row, place) : kNowhere;
      }
      shared.loader.wait(turn);
      __syncthreads();
      patch += int(p.partitions);
      if (patch < int(p.patches)) fetch(patch, (turn + 1) % 2);
      multiply(p, shared, turn % 2, offsets[0], sums[0]);
      if (first_tap + kTapsPerGroup < int(p.window.taps)) {
        multiply(p, shared, turn % 2, offsets[1], sums[1]);
      }
      if (sums_bias) {
        const auto pair = sum_pixels<Element>(shared.dy[turn % 2], thread / 32 * 16);
        bias[0] += pair.at[0], bias[1] += pair.at[1];
      }
      __syncthreads();
    }
    const int filter = column + thread / 32 * 16 + thread % 32 / 4 + thread % 4 * 8;
    if (sums_bias && thread % 4 < 2 && filter < int(p.filters)) {
      p.bias[partition * int(p.filters) + filter] = thread % 4 ? bias[1] : bias[0];
    }
    write(p, partition, tap, column, sums[0]);
    write(p, partition, tap + kTapsPerGroup, column, sums[1]);
  }
};

}  // namespace cutlass_conv::stem
