// The geometry that the Hopper kernels' loaders and epilogues share.
#pragma once

#include "common/arguments.h"

namespace cutlass_conv::hopper {

// All that TMA moves is made of subtiles: 64 swizzled rows of 128 bytes.
constexpr int kSubtileRows = 64, kRowBytes = 128, kSubtileBytes = kSubtileRows * kRowBytes;
constexpr int kGroupThreads = 128, kConsumers = 2;

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

struct Tile {
  int row, column, partition;
  int width;  // the columns that are multiplied: the last tile of a row may have fewer
};

// Clusters take turns at the list of work tiles. The blocks of one get adjacent rows of one column,
// or else split the sum of one tile.
struct Schedule {
  Divisor cluster_size;
  int64_t splits_sum;
  int64_t clusters;
  int64_t work_tiles;     // of all the clusters together
  Divisor columns, rows;  // digits of a work tile, fastest first; the rest is wgrad's partition
  int64_t last_width;
  int64_t iterations;  // of the mainloop, the same for every tile
  // A tap takes `chunks` iterations, and the last has only so many steps of `wgmma`.
  Divisor chunks;
  int64_t last_steps;
  // A pointwise layer may read NCHW in place. Each image then takes a whole number of subtiles.
  int64_t is_planar;
  Divisor subtiles_per_image;
};

// Where an im2col box starts, for each pixel of the GEMM.
struct Traversal {
  Divisor columns, rows, frames;
  int64_t first_w, first_h, first_d, stride_w, stride_h, stride_d;

  template <int kRank>
  CUTLASS_CONV_DEVICE Pixel output_at(int index) const {
    const int w = columns.divmod(index), h = rows.divmod(index);
    const int d = kRank == 3 ? frames.divmod(index) : 0;
    return {index, d, h, w};
  }
  template <int kRank>
  CUTLASS_CONV_DEVICE Pixel at(int index) const {
    const Pixel out = output_at<kRank>(index);
    return {out.n, kRank == 3 ? out.d * int(stride_d) + int(first_d) : 0,
            out.h * int(stride_h) + int(first_h), out.w * int(stride_w) + int(first_w)};
  }
};

// A subtile of wgrad holds 64 channels of one tap.
struct Subtile {
  int channel, tap;
};

// X or dY as a side of wgrad's GEMM. dY is the case of one tap, so either can take either side.
struct Side {
  Traversal traversal;
  int64_t channels, taps;
  Divisor subtiles_per_tap, taps_w, taps_h;
  int64_t dilation_w, dilation_h, dilation_d;

  // A subtile beyond the last tap gets channels that do not exist: it loads zeros and stores
  // nothing.
  CUTLASS_CONV_DEVICE Subtile subtile(int start) const {
    int tap = start / kSubtileRows;
    const int channel = subtiles_per_tap.divmod(tap) * kSubtileRows;
    return tap < int(taps) ? Subtile{channel, tap} : Subtile{int(channels), 0};
  }
};

}  // namespace cutlass_conv::hopper
