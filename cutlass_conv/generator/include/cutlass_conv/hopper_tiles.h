// The geometry that the Hopper kernels' loaders and writers share. Each struct of words has a twin
// in `planning/hopper_launches.py`.
#pragma once

#include "cutlass_conv/arguments.h"

namespace cutlass_conv::hopper {

// All that TMA moves is made of panels: 64 swizzled rows of 128 bytes.
constexpr int kPanelRows = 64, kRowBytes = 128, kPanelBytes = kPanelRows * kRowBytes;
constexpr int kGroupThreads = 128, kConsumers = 2;

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

struct Tile {
  int row, column, slice;
};

// Clusters take turns at the list of tiles. The blocks of one get adjacent rows of one column.
struct Schedule {
  Word cluster_size, clusters;
  Word turns;             // of all the clusters together
  Divisor columns, rows;  // digits of a turn, fastest first; the rest is wgrad's slice
  Word iterations;        // of the mainloop, the same for every tile
};

struct Pixel {
  int w, h, n;
};

// Where an im2col box starts, for each pixel of the GEMM.
struct Traversal {
  Divisor columns, rows;
  Word first_w, first_h, stride_w, stride_h;

  CUTLASS_CONV_DEVICE Pixel at(int index) const {
    const int w = columns.peel(index) * int(stride_w) + int(first_w);
    const int h = rows.peel(index) * int(stride_h) + int(first_h);
    return {w, h, index};
  }
};

// A panel of wgrad holds 64 channels of one tap.
struct Panel {
  int channel, tap;
};

// X or dY as a side of wgrad's GEMM. dY is the case of one tap, so either can take either side.
struct Side {
  Traversal traversal;
  Word channels, taps;
  Divisor panels_per_tap, taps_w;
  Word dilation_w, dilation_h;

  // A panel beyond the last tap gets channels that do not exist: it loads zeros and stores nothing.
  CUTLASS_CONV_DEVICE Panel panel(int start) const {
    int tap = start / kPanelRows;
    const int channel = panels_per_tap.peel(tap) * kPanelRows;
    return tap < int(taps) ? Panel{channel, tap} : Panel{int(channels), 0};
  }
};

}  // namespace cutlass_conv::hopper
