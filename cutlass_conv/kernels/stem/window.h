// The input of a stem, which has at most four channels: too few for TMA's 16 bytes. Threads copy
// the window under a patch of outputs to shared memory, from any strides, as one 8-byte cell for
// each pixel. They then gather the tensor cores' A from the cells, so no im2col matrix is ever
// stored.
//
// A tap or a pixel that does not exist reads a cell of zeros, so a NaN reaches only its own
// results.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/entry.h"
#include "common/arguments.h"

namespace cutlass_conv::stem {

// A block's GEMM has 64 pixels and 64 filters. B lies in subtiles of 64 swizzled rows of 128 bytes,
// which are four steps of the tensor cores deep.
constexpr int kThreads = 128, kSide = 64, kSteps = 4;
constexpr int kRowBytes = 128, kSubtileBytes = kSide * kRowBytes;

// Each 64 rows of the GEMM are a rectangle of one image.
struct Patches {
  Divisor across, down;  // patches in an image
  int64_t columns_log2;  // of a patch
  int64_t height, width;

  CUTLASS_CONV_DEVICE int row_of(int row) const { return row >> int(columns_log2); }
  CUTLASS_CONV_DEVICE int column_of(int row) const { return row & ((1 << int(columns_log2)) - 1); }

  CUTLASS_CONV_DEVICE Pixel at(int first_row, int row = 0) const {
    int n = uint32_t(first_row) / kSide;
    const int w = across.divmod(n) << int(columns_log2), h = down.divmod(n) * row_of(kSide);
    return {n, 0, h + row_of(row), w + column_of(row)};
  }
  CUTLASS_CONV_DEVICE bool holds(Pixel at) const { return at.h < int(height) && at.w < int(width); }
};

using Cell = Vector<uint32_t, 2>;
constexpr int kCellChannels = 4;
constexpr int kNowhere = 1 << 24;  // as an offset into the window

CUTLASS_CONV_DEVICE int swizzled(int row, int byte) {
  return row * kRowBytes + (byte ^ row % 8 * 16);
}

// One pixel's or one tap's channels, as they are loaded. Joining them waits for the loads.
struct Channels {
  uint32_t at[kCellChannels];

  CUTLASS_CONV_DEVICE void load(const void* data, uint32_t offset, int64_t stride, int count) {
    const uint16_t* from = static_cast<const uint16_t*>(data) + offset;
#pragma unroll
    for (int c = 0; c < kCellChannels; ++c, from += stride) {
      at[c] = 0;
      asm volatile("{.reg .pred p; setp.gt.s32 p, %2, %3; @p ld.global.u16 %0, [%1];}"
                   : "+r"(at[c])
                   : "l"(from), "r"(count), "r"(c));
    }
  }
  CUTLASS_CONV_DEVICE Cell joined() const {
    return {__byte_perm(at[0], at[1], 0x5410), __byte_perm(at[2], at[3], 0x5410)};
  }
};

struct Window {
  Tensor x;
  int64_t channel_stride, channels;
  Axis rows, columns;
  Divisor width, taps_w;
  int64_t cells, taps;
  int64_t start;  // in shared memory. The cell of zeros follows the others

  // A thread's cells among 512.
  static constexpr int kBatch = 4;
  using Batch = Channels[kBatch];

  CUTLASS_CONV_DEVICE int zeros() const { return int(start) + int(cells) * int(sizeof(Cell)); }
  CUTLASS_CONV_DEVICE void initialize() const {
    if (threadIdx.x == 0) shared_at<Cell>(zeros()) = {};
  }

  // The address of the cell that a pixel of the patch meets at the first tap.
  CUTLASS_CONV_DEVICE int address_of(int row, int column) const {
    return int(start) + offset(row * int(rows.stride), column * int(columns.stride));
  }
  CUTLASS_CONV_DEVICE int offset_of(int tap) const {
    int r = tap;
    const int s = taps_w.divmod(r);
    return tap < int(taps) ? offset(r * int(rows.dilation), s * int(columns.dilation)) : kNowhere;
  }
  CUTLASS_CONV_DEVICE Cell read(int address, int offset) const {
    return shared_at<Cell>(min(address + offset, zeros()));
  }

  // Starts the loads of a batch, for the patch whose first output is `corner`.
  CUTLASS_CONV_DEVICE void fetch(Batch& batch, Pixel corner, int first = 0) const {
    const int top = corner.h * int(rows.stride) - int(rows.pad);
    const int left = corner.w * int(columns.stride) - int(columns.pad);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i && first + i * kThreads >= int(cells)) break;
      const int cell = first + i * kThreads + threadIdx.x;
      int row = cell;
      const int column = width.divmod(row);
      const Pixel at{corner.n, 0, top + row, left + column};
      const bool is_inside = cell < int(cells) && uint32_t(at.h) < uint32_t(rows.size) &&
                             uint32_t(at.w) < uint32_t(columns.size);
      batch[i].load(x.data, at.offset(x), channel_stride, is_inside ? int(channels) : 0);
    }
  }

  // Stores the first batch, which has been fetched, and then copies any others.
  CUTLASS_CONV_DEVICE void fill(Batch& batch, Pixel corner) const {
#pragma unroll 1
    for (int first = 0;;) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int cell = first + i * kThreads + threadIdx.x;
        if (cell < int(cells))
          shared_at<Cell>(int(start) + cell * sizeof(Cell)) = batch[i].joined();
      }
      first += kBatch * kThreads;
      if (first >= int(cells)) return;
      fetch(batch, corner, first);
    }
  }

 private:
  CUTLASS_CONV_DEVICE int offset(int row, int column) const {
    return (row * int(width.value) + column) * int(sizeof(Cell));
  }
};

}  // namespace cutlass_conv::stem
