// The epilogue of Hopper's wgrad. `epilogue.h` says where a thread's sums lie.
#pragma once

#include "common/epilogue.h"
#include "hopper/tiles.h"

namespace cutlass_conv::hopper {

// The gradient itself. Strides count elements.
struct FilterGradient {
  void* data;
  int64_t k, tap, c;
  int64_t is_paired;  // adjacent channels can be stored at once
};

// The sums of the first `count` rows or columns of dY's side of the GEMM: by partition, by tile of
// those that have the same ones, and by row or column.
struct BiasPartials {
  float* data;  // null if they are not wanted
  int64_t is_along_columns, tiles, count;
};

// If `filter` has data, a tile has the whole sum and is rounded and stored there. Otherwise each
// partition has an fp32 matrix of its own, which the reduce kernel adds up in a fixed order.
struct WgradStores {
  float* partials;
  int64_t pitch, partition_stride;
  FilterGradient filter;
  BiasPartials bias;
};

// The sums go straight from the registers. In fp32, four threads fill a 32-byte sector.
template <class Element, int kRows, int kRowStep, int kColumns>
class WgradEpilogue {
 public:
  using Params = WgradStores;
  static constexpr int kRuns = kRows * kColumns / kGroupThreads / 4;

  struct Storage {};

  static CUTLASS_CONV_DEVICE void initialize(const Params&, Storage&) {}

  CUTLASS_CONV_DEVICE WgradEpilogue(const Params& p, Storage&, int, int thread)
      : p_(p), thread_(thread) {}

  template <class Loads>
  CUTLASS_CONV_DEVICE void begin(const Loads&, Tile) {}

  template <class Loads, class Sums>
  CUTLASS_CONV_DEVICE void write(const Loads& loads, Tile tile, const Sums& sums) {
    if (!p_.filter.data) return write_partials(loads, tile, sums);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int i = 4 * run;
      write_run(loads, tile, run, {sums(i), sums(i + 1), sums(i + 2), sums(i + 3)});
    }
  }

  // Four of a thread's sums, to the filter. The rows are dY's channels.
  template <class Loads>
  CUTLASS_CONV_DEVICE void write_run(const Loads& loads, Tile tile, int run,
                                     Vector<float, 4> sums) const {
    const FilterGradient& out = p_.filter;
    const int column = run % (kColumns / 8) * 8;
    const auto [first, tap] = loads.columns.subtile(tile.column + column / 64 * 64);
    const int c = first + column % 64 + thread_ % 4 * 2;
    const int k = tile.row + run / (kColumns / 8) * kRowStep + first_row();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (k + 8 * i >= int(loads.rows.channels) || c >= int(loads.columns.channels)) continue;
      const uint32_t pair = round_run<NoEpilogue<Element>, 0, 2>(sums.at + 2 * i).at[0];
      uint16_t* to =
          static_cast<uint16_t*>(out.data) +
          ((k + 8 * i) * uint32_t(out.k) + tap * uint32_t(out.tap) + c * uint32_t(out.c));
      if (out.is_paired) {
        *reinterpret_cast<uint32_t*>(to) = pair;
      } else {
        to[0] = pair, to[uint32_t(out.c)] = pair >> 16;
      }
    }
  }

  CUTLASS_CONV_DEVICE void finish() {}

 private:
  const Params& p_;
  const int thread_;

  // A subtile's place in the matrix, and how many channels its tap has left: a multiple of 8.
  struct Span {
    int first, count;
  };

  static CUTLASS_CONV_DEVICE Span span(const Side& side, int start) {
    const auto [channel, tap] = side.subtile(start);
    return {tap * int(side.channels) + channel, int(side.channels) - channel};
  }

  CUTLASS_CONV_DEVICE int first_row() const { return thread_ / 32 * 16 + thread_ % 32 / 4; }

  template <class Loads, class Sums>
  CUTLASS_CONV_DEVICE void write_partials(const Loads& loads, Tile tile, const Sums& sums) const {
    float* matrix = p_.partials + tile.partition * p_.partition_stride + thread_ % 4 * 2;
#pragma unroll
    for (int m = 0; m < kRows; m += kSubtileRows) {
      const Span rows = span(loads.rows, tile.row + m / kSubtileRows * kRowStep);
#pragma unroll
      for (int n = 0; n < kColumns; n += kSubtileRows) {
        const Span columns = span(loads.columns, tile.column + n);
        float* corner = matrix + (rows.first + first_row()) * p_.pitch + columns.first;
#pragma unroll
        for (int i = 0; i < kSubtileRows / 2; i += 2) {
          const int row = i % 4 * 4, column = i / 4 * 8;
          const int at = (m / kSubtileRows * kColumns + n) / 2 + i;
          // For a plain store the compiler splits some of the pairs, and so their sectors.
          if (first_row() + row < rows.count && column < columns.count) {
            __stwb(reinterpret_cast<float2*>(corner + row * p_.pitch + column),
                   make_float2(sums(at), sums(at + 1)));
          }
        }
      }
    }
  }
};

}  // namespace cutlass_conv::hopper
