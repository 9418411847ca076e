// The producer's half of the mainloop: one thread asks TMA for each stage of a tile.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass_conv/hopper_tiles.h"

namespace cutlass_conv::hopper {

// A free stage of the pipeline. The blocks of a cluster need the same B, so each panel of it is
// fetched by one of them and multicast.
struct Stage {
  char *a, *b;
  uint64_t* barrier;
  bool is_paired;
  int rank;

  static constexpr uint16_t kBothBlocks = 0b11;

  template <class Alone, class Multicast, class... Arguments>
  CUTLASS_CONV_DEVICE void load_b(int panel, const TensorMap& map, Arguments... arguments) const {
    if (!is_paired) {
      Alone::copy(&map, barrier, arguments...);
    } else if (panel % 2 == rank) {
      Multicast::copy(&map, barrier, kBothBlocks, arguments...);
    }
  }
};

// fprop and dgrad: A is one box of pixels, and B is panels of one tap of the filter.
template <class Element, int kColumns, bool kIsDgrad>
struct PixelLoader {
  struct Taps {
    Word count, first_offset, step;  // dgrad meets the pixels in the reverse order of the taps

    CUTLASS_CONV_DEVICE uint16_t offset(int tap) const {
      return int(first_offset) + tap * int(step);
    }
  };

  struct Params {
    TensorMap a, b;
    Traversal traversal;
    Taps taps_w, taps_h;
    Word channels;
  };

  template <class Acquire>
  static CUTLASS_CONV_DEVICE void load(const Params& p, Tile tile, int iterations,
                                       Acquire acquire) {
    constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const Pixel pixel = p.traversal.at(tile.row);
    int channel = 0, s = 0, r = 0;
#pragma unroll 1
    for (; iterations > 0; --iterations) {
      const Stage stage = acquire();
      cute::SM90_TMA_LOAD_IM2COL_4D::copy(&p.a, stage.barrier, stage.a, channel, pixel.w, pixel.h,
                                          pixel.n, p.taps_w.offset(s), p.taps_h.offset(r));
#pragma unroll
      for (int i = 0; i < kColumns / kPanelRows; ++i) {
        const int column = tile.column + i * kPanelRows;
        stage.load_b<cute::SM90_TMA_LOAD_4D, cute::SM90_TMA_LOAD_MULTICAST_4D>(
            i, p.b, kHint, stage.b + i * kPanelBytes, kIsDgrad ? column : channel, s, r,
            kIsDgrad ? channel : column);
      }
      channel += kRowBytes / sizeof(Element);
      if (channel >= int(p.channels)) {
        channel = 0;
        if (++s == int(p.taps_w.count)) s = 0, ++r;
      }
    }
  }
};

// wgrad: both sides are panels of the same 64 pixels. A tile may span several taps, so that a layer
// with few channels still fills it.
template <int kRows, int kColumns>
struct GradientLoader {
  struct Params {
    TensorMap a, b;
    Side rows, columns;
  };

  struct Box {
    int channel;
    uint16_t w, h;
  };

  static CUTLASS_CONV_DEVICE Box box(const Side& side, int start) {
    auto [channel, tap] = side.panel(start);
    const int s = side.taps_w.peel(tap);
    return {channel, uint16_t(s * int(side.dilation_w)), uint16_t(tap * int(side.dilation_h))};
  }

  template <class Acquire>
  static CUTLASS_CONV_DEVICE void load(const Params& p, Tile tile, int iterations,
                                       Acquire acquire) {
    using Load = cute::SM90_TMA_LOAD_IM2COL_4D;
    constexpr int kPanelsA = kRows / kPanelRows, kPanelsB = kColumns / kPanelRows;
    Box a[kPanelsA], b[kPanelsB];
#pragma unroll
    for (int i = 0; i < kPanelsA; ++i) a[i] = box(p.rows, tile.row + i * kPanelRows);
#pragma unroll
    for (int i = 0; i < kPanelsB; ++i) b[i] = box(p.columns, tile.column + i * kPanelRows);

    // The last slice may run past the last image, where TMA supplies zeros.
    int index = tile.slice * iterations * kPanelRows;
#pragma unroll 1
    for (; iterations > 0; --iterations, index += kPanelRows) {
      const Pixel at_a = p.rows.traversal.at(index), at_b = p.columns.traversal.at(index);
      const Stage stage = acquire();
#pragma unroll
      for (int i = 0; i < kPanelsA; ++i) {
        Load::copy(&p.a, stage.barrier, stage.a + i * kPanelBytes, a[i].channel, at_a.w, at_a.h,
                   at_a.n, a[i].w, a[i].h);
      }
#pragma unroll
      for (int i = 0; i < kPanelsB; ++i) {
        stage.load_b<Load, cute::SM90_TMA_LOAD_IM2COL_MULTICAST_4D>(
            i, p.b, stage.b + i * kPanelBytes, b[i].channel, at_b.w, at_b.h, at_b.n, b[i].w,
            b[i].h);
      }
    }
  }
};

}  // namespace cutlass_conv::hopper
