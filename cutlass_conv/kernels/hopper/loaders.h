// The producer's half of the mainloop: one thread asks TMA for each stage of a tile.
#pragma once

#include "hopper/tma.h"

namespace cutlass_conv::hopper {

// A free stage of the pipeline. The blocks of a cluster need the same B, so each subtile of it is
// fetched by one of them and multicast.
struct Stage {
  char *a, *b;
  uint64_t* barrier;
  bool is_paired;
  int rank, width;

  static constexpr uint16_t kBothBlocks = 0b11;

  // `load` takes where the subtile lands, and then the mask of a multicast, if it is one.
  template <class Load>
  CUTLASS_CONV_DEVICE void load_b(int subtile, Load load) const {
    const Landing to{b + subtile * kSubtileBytes, barrier};
    if (subtile > 0 && subtile * kSubtileRows >= width) return;
    if (!is_paired) {
      load(to);
    } else if (subtile % 2 == rank) {
      load(to, uint16_t(kBothBlocks));
    }
  }
};

struct Taps {
  Divisor count;
  int64_t first_offset, step;  // dgrad meets the pixels in the reverse order of the taps

  CUTLASS_CONV_DEVICE uint16_t offset(int tap) const { return int(first_offset) + tap * int(step); }
};

// A pointwise convolution of another tensor, whose products join the same sums. It takes the last
// `chunks` iterations of the mainloop.
struct Shortcut {
  TensorMap a, b;
  int64_t chunks;
};

struct PixelLoads {
  TensorMap a, b;
  Shortcut shortcut;
  Traversal traversal;
  Taps taps_w, taps_h, taps_d;
};

// fprop and dgrad: A is one box of pixels, and B is subtiles of one tap of the filter.
template <class Element, int kRank, int kRows, int kColumns, bool kIsDgrad, bool kMayBePlanar>
struct PixelLoader {
  using Params = PixelLoads;

  template <class Acquire>
  static CUTLASS_CONV_DEVICE void load(const Params& p, Tile tile, const Schedule& schedule,
                                       Acquire acquire) {
    const Pixel pixel = p.traversal.at<kRank>(tile.row);
    const int shortcut_chunks = kIsDgrad ? 0 : int(p.shortcut.chunks);
    int t = tile.partition * int(schedule.iterations), chunk = schedule.chunks.divmod(t);
    int s = p.taps_w.count.divmod(t), r = kRank == 3 ? p.taps_h.count.divmod(t) : t;
#pragma unroll 1
    for (int left = int(schedule.iterations) - shortcut_chunks; left > 0; --left) {
      const Stage stage = acquire();
      const int channel = chunk * (kRowBytes / sizeof(Element));
      if (kMayBePlanar && schedule.is_planar) {
#pragma unroll
        for (int i = 0; i < kRows / kSubtileRows; ++i) {
          const Landing to{stage.a + i * kSubtileBytes, stage.barrier};
          load_planes(p.a, to, schedule, tile.row + i * kSubtileRows, channel);
        }
      } else {
        const Offsets offsets{p.taps_w.offset(s), p.taps_h.offset(r), p.taps_d.offset(t)};
        Tma<kRank>::load_pixels(p.a, {stage.a, stage.barrier}, channel, pixel, offsets);
      }
#pragma unroll
      for (int i = 0; i < kColumns / kSubtileRows; ++i) {
        const int column = tile.column + i * kSubtileRows;
        const int c = kIsDgrad ? column : channel, k = kIsDgrad ? channel : column;
        stage.load_b(i, [&](Landing to, auto... blocks) {
          Tma<kRank>::load_filter(p.b, to, c, {k, t, r, s}, blocks...);
        });
      }
      if (++chunk == int(schedule.chunks.value)) {
        chunk = 0;
        if (++s == int(p.taps_w.count.value)) s = 0, ++r;
        if (kRank == 3 && r == int(p.taps_h.count.value)) r = 0, ++t;
      }
    }
#pragma unroll 1
    for (chunk = 0; chunk < shortcut_chunks; ++chunk) {
      const Stage stage = acquire();
      const int channel = chunk * (kRowBytes / sizeof(Element));
      const Pixel output = p.traversal.output_at<kRank>(tile.row);
      Tma<kRank>::load_pixels(p.shortcut.a, {stage.a, stage.barrier}, channel, output, {});
#pragma unroll
      for (int i = 0; i < kColumns / kSubtileRows; ++i) {
        const Pixel filter{tile.column + i * kSubtileRows};
        stage.load_b(i, [&](Landing to, auto... blocks) {
          Tma<kRank>::load_filter(p.shortcut.b, to, channel, filter, blocks...);
        });
      }
    }
  }
};

struct WgradLoads {
  TensorMap a, b;
  Side rows, columns;
};

// wgrad: both sides are subtiles of the same 64 pixels. A tile may span several taps, so that a
// layer with few channels still fills it.
template <int kRank, int kRows, int kColumns, bool kMayBePlanar>
struct WgradLoader {
  using Params = WgradLoads;

  struct Box {
    int channel;
    Offsets offsets;
  };

  static CUTLASS_CONV_DEVICE Box box(const Side& side, int start) {
    auto [channel, tap] = side.subtile(start);
    const int s = side.taps_w.divmod(tap);
    const int r = kRank == 3 ? side.taps_h.divmod(tap) : tap;
    return {channel,
            {uint16_t(s * int(side.dilation_w)), uint16_t(r * int(side.dilation_h)),
             uint16_t(tap * int(side.dilation_d))}};
  }

  template <class Acquire>
  static CUTLASS_CONV_DEVICE void load(const Params& p, Tile tile, const Schedule& schedule,
                                       Acquire acquire) {
    constexpr int kSubtilesA = kRows / kSubtileRows, kSubtilesB = kColumns / kSubtileRows;
    Box a[kSubtilesA], b[kSubtilesB];
#pragma unroll
    for (int i = 0; i < kSubtilesA; ++i) a[i] = box(p.rows, tile.row + i * kSubtileRows);
#pragma unroll
    for (int i = 0; i < kSubtilesB; ++i) b[i] = box(p.columns, tile.column + i * kSubtileRows);

    // The last partition may run past the last image, where TMA supplies zeros.
    int iterations = schedule.iterations, index = tile.partition * iterations * kSubtileRows;
#pragma unroll 1
    for (; iterations > 0; --iterations, index += kSubtileRows) {
      const Pixel at_a = p.rows.traversal.at<kRank>(index);
      const Pixel at_b = p.columns.traversal.at<kRank>(index);
      const Stage stage = acquire();
      auto load = [&](const TensorMap& map, Box box, Pixel at, Landing to, auto... blocks) {
        if (kMayBePlanar && schedule.is_planar) {
          load_planes(map, to, schedule, index, box.channel, blocks...);
        } else {
          Tma<kRank>::load_pixels(map, to, box.channel, at, box.offsets, blocks...);
        }
      };
#pragma unroll
      for (int i = 0; i < kSubtilesA; ++i) {
        load(p.a, a[i], at_a, {stage.a + i * kSubtileBytes, stage.barrier});
      }
#pragma unroll
      for (int i = 0; i < kSubtilesB; ++i) {
        stage.load_b(i, [&](Landing to, auto... blocks) { load(p.b, b[i], at_b, to, blocks...); });
      }
    }
  }
};

}  // namespace cutlass_conv::hopper
