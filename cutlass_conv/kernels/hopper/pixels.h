// Which pixel each row of a GEMM stands for, and how TMA moves a subtile of such rows.
#pragma once

#include "hopper/tma.h"

namespace cutlass_conv::hopper {

// The pixels in order, running on from row to row and from image to image.
template <int kRank>
struct PixelsInOrder {
  Divisor columns, rows, frames;
  int64_t images, width;  // `columns` is more than the width if images are padded to subtiles

  CUTLASS_CONV_DEVICE Pixel at(int subtile_row, int row = 0) const {
    int n = subtile_row + row;
    const int w = columns.divmod(n), h = rows.divmod(n);
    const int d = kRank == 3 ? frames.divmod(n) : 0;
    return {n, d, h, w};
  }
  CUTLASS_CONV_DEVICE int per_image() const {
    return int(columns.value) * int(rows.value) * int(frames.value);
  }
  CUTLASS_CONV_DEVICE bool holds(Pixel at) const { return at.n < int(images) && at.w < int(width); }

  static CUTLASS_CONV_DEVICE void load(const TensorMap& map, Landing to, int channel, Pixel at) {
    Tma<kRank>::load_pixels(map, to, channel, at, {});
  }
  static CUTLASS_CONV_DEVICE void store(const TensorMap& map, const void* from, int channel,
                                        Pixel at) {
    Tma<kRank>::store_pixels(map, from, channel, at);
  }
};

}  // namespace cutlass_conv::hopper
