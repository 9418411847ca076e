// Depthwise wgrad. Each warp keeps the sums of one patch of the filter in registers while its block
// walks one split-K partition of the tiles, and the block then writes its partial sums.
#pragma once

#include "depthwise/tile.h"

namespace cutlass_conv::depthwise {

template <class Element, int kRank>
struct Wgrad {
  using S = Slab<Element>;
  using Sum = typename S::Sum;
  using Sums = typename S::Sums;
  using WideRun = typename S::WideRun;

  static constexpr int kPatchRows = 4, kPatchTaps = kPatchRows * kMostTaps;
  static constexpr int kTeamsInWarp = 32 / S::kLanes;
  using PatchSums = Sums[kPatchRows][kMostTaps];
  using Gradient = Sums[kStripRows][kStripColumns];

  // How each phase of a chunk is cut into patches, along one axis.
  struct Cut {
    Divisor patches;
    int64_t taps;
  };

  struct Params {
    Divisor slabs, frame_taps;
    Side rows, columns;
    int64_t strips;  // in a tile
    int64_t chunks;  // of the filter, over all its axes
    int64_t tiles, partitions;
    Divisor multiplier;
    Cut row_cut, column_cut;
    Divisor patches;  // in a chunk
    int64_t warps;    // that share a patch
    Window<Element> x, dy;
    Tensor partials;  // partitions, T, R, S, K
    Tensor bias;      // the sums of dY, as partitions by K, if it has data
  };

  // One axis of a warp's patch: `taps` of them from `tap` on, in one phase of the chunk.
  struct Span {
    Chunk chunk;
    int phase, tap, taps;
  };

  static CUTLASS_CONV_DEVICE Span span(const Side& side, const Cut& cut, int& block, int& patch) {
    const Chunk chunk = side.chunk(block);
    const int tap = cut.patches.divmod(patch) * int(cut.taps), phase = side.phases.divmod(patch);
    return {chunk, phase, tap, min(int(cut.taps), side.taps(chunk, phase) - tap)};
  }

  // Each row of X is read and widened once, for both rows of dY.
  template <int kTaps>
  static CUTLASS_CONV_DEVICE void slide(PatchSums& sums, const Gradient& dy, int pixel, int pitch,
                                        int patch_rows, int height) {
#pragma unroll
    for (int i = 0; i < kPatchRows + kStripRows - 1; ++i) {
      if (i >= patch_rows + height - 1) break;
      Sums x[kStripColumns + kTaps - 1];
      S::read(x, pixel + i * pitch);
#pragma unroll
      for (int row = 0; row < kStripRows; ++row) {
        const int r = i - row;
        if (r < 0 || r >= kPatchRows || r >= patch_rows || (row > 0 && row >= height)) continue;
#pragma unroll
        for (int j = 0; j < kStripColumns; ++j) {
#pragma unroll
          for (int s = 0; s < kTaps; ++s) S::add_product(sums[r][s], x[j + s], dy[row][j]);
        }
      }
    }
  }

  static CUTLASS_CONV_DEVICE void add_strip(const Params& p, PatchSums& sums, int x, int gradient,
                                            int rows, int taps, int height) {
    Gradient dy;
    S::read(dy[0], gradient);
    S::read(dy[1], gradient + (height - 1) * int(p.dy.pitch));
    const int pitch = p.x.pitch;
    if (taps == 3) {
      slide<3>(sums, dy, x, pitch, rows, height);
    } else if (taps > 5) {  // six is too rare for code of its own, and a spare sum is never stored
      slide<7>(sums, dy, x, pitch, rows, height);
    } else if (taps == 5) {
      slide<5>(sums, dy, x, pitch, rows, height);
    } else if (taps == 4) {
      slide<4>(sums, dy, x, pitch, rows, height);
    } else if (taps == 2) {
      slide<2>(sums, dy, x, pitch, rows, height);
    } else {
      slide<1>(sums, dy, x, pitch, rows, height);
    }
  }

  // The same products in the same order, but only for the pixels that dY really has.
  static CUTLASS_CONV_DEVICE void add_pixels(const Params& p, PatchSums& sums, int x, int row,
                                             int column, int rows, int taps, int height) {
    const int lane = threadIdx.x % S::kLanes;
#pragma unroll 1
    for (int pixel = 0; pixel < height * kStripColumns; ++pixel) {
      const int i = pixel / kStripColumns, j = pixel % kStripColumns;
      if (p.dy.rows.offset(row + i) + p.dy.columns.offset(column + j) < 0) continue;
      Sums dy[1], value[1];
      S::read(dy, p.dy.byte(row + i, column + j) + lane * S::kLaneBytes);
#pragma unroll
      for (int t = 0; t < kPatchTaps; ++t) {
        const int r = t / kMostTaps, s = t % kMostTaps;
        if (r >= rows || s >= taps) continue;
        S::read(value, x + (i + r) * int(p.x.pitch) + (j + s) * kPixelBytes);
        S::add_product(sums[r][s], value[0], dy[0]);
      }
    }
  }

  static CUTLASS_CONV_DEVICE void load(const Params& p, int channel, int t, Spot top,
                                       Chunk row_chunk, Spot left, Chunk column_chunk) {
    p.x.template chart<kRank>(t, p.rows, top, row_chunk, p.columns, left, column_chunk);
    p.dy.template chart<kRank>(0, p.rows, top, {}, p.columns, left, {});
    __syncthreads();
    p.x.load_inputs(channel, p.multiplier);
    p.dy.load(channel, channel, channel + S::kChannels - 1);
    await_loads();
    p.x.spread(channel, p.multiplier);
    __syncthreads();
  }

  // Of the teams' runs in shared memory, in a fixed order.
  static CUTLASS_CONV_DEVICE WideRun total_of(int byte, int team_bytes, int teams) {
    WideRun total = {};
#pragma unroll 1
    for (int team = 0; team < teams; ++team) {
      const WideRun part = shared_at<WideRun>(byte + team * team_bytes);
#pragma unroll
      for (int e = 0; e < S::kWideRun; ++e) total.at[e] += part.at[e];
    }
    return total;
  }

  // Adds up the teams that share a patch.
  static CUTLASS_CONV_DEVICE void write(const Params& p, const PatchSums& sums, int t,
                                        const Span& r, const Span& s, int channel, int partition) {
    constexpr int kWide = S::kWideRun, kRuns = S::kChannels / kWide;
    constexpr int kTeamBytes = kPatchTaps * S::kSumBytes;
    int warp = threadIdx.x / 32;
    const int patch = p.patches.divmod(warp), teams = int(p.warps) * kTeamsInWarp;
    const int first = patch * teams * kTeamBytes;
    const bool is_active = warp < int(p.warps);
    if (is_active) {
      const int team = warp * kTeamsInWarp + threadIdx.x % 32 / S::kLanes;
      const int to = first + team * kTeamBytes + threadIdx.x % S::kLanes * sizeof(Sums);
#pragma unroll
      for (int i = 0; i < kPatchTaps; ++i) {
        shared_at<Sums>(to + i * S::kSumBytes) = sums[i / kMostTaps][i % kMostTaps];
      }
    }
    __syncthreads();
    if (!is_active) return;
#pragma unroll 1
    for (int i = warp * 32 + threadIdx.x % 32; i < kPatchTaps * kRuns; i += int(p.warps) * 32) {
      const int row = i / kRuns / kMostTaps, column = i / kRuns % kMostTaps;
      const int k = channel + i % kRuns * kWide;
      if (row >= r.taps || column >= s.taps || k >= int(p.dy.channels)) continue;
      const WideRun total = total_of(first + 16 * i, kTeamBytes, teams);
      const Tensor& out = p.partials;
      const int64_t offset = partition * out.n + t * out.d + k +
                             p.rows.filter_index(r.chunk, r.phase, r.tap + row) * out.h +
                             p.columns.filter_index(s.chunk, s.phase, s.tap + column) * out.w;
      *reinterpret_cast<WideRun*>(static_cast<Sum*>(out.data) + offset) = total;
    }
  }

  static CUTLASS_CONV_DEVICE void add_gradient(const Params& p, Sums& total, int gradient,
                                               int height) {
#pragma unroll 1
    for (int row = 0; row < height; ++row) {
      Sums dy[kStripColumns];
      S::read(dy, gradient + row * int(p.dy.pitch));
#pragma unroll
      for (int i = 0; i < kStripColumns * S::kPack; ++i) {
        total.at[i % S::kPack] += dy[i / S::kPack].at[i % S::kPack];
      }
    }
  }

  static CUTLASS_CONV_DEVICE void write_bias(const Params& p, Sums own, int channel,
                                             int partition) {
    shared_at<Sums>(threadIdx.x * sizeof(Sums)) = own;
    __syncthreads();
    const int k = channel + threadIdx.x * S::kWideRun;
    if (threadIdx.x < S::kChannels / S::kWideRun && k < int(p.dy.channels)) {
      Sum* to = static_cast<Sum*>(p.bias.data) + partition * p.bias.n + k;
      *reinterpret_cast<WideRun*>(to) = total_of(16 * threadIdx.x, S::kSumBytes, S::kTeams);
    }
    __syncthreads();
  }

  static CUTLASS_CONV_DEVICE void run(const Params& p) {
    int partition = blockIdx.x, warp = threadIdx.x / 32, patch = p.patches.divmod(warp);
    const int channel = p.slabs.divmod(partition) * S::kChannels;
    const int chunks = partition, is_first_patch = patch == 0;
    const Span s = span(p.columns, p.column_cut, partition, patch);
    const Span r = span(p.rows, p.row_cut, partition, patch);
    const int frame_tap = kRank == 3 ? p.frame_taps.divmod(partition) : 0;
    // Every chunk of the filter meets all of dY, so the first one sums it.
    const bool sums_bias = p.bias.data && chunks == partition * int(p.chunks);
    const bool is_active = warp < int(p.warps) && r.taps > 0 && s.taps > 0;
    const int team = is_active ? warp * kTeamsInWarp + threadIdx.x % 32 / S::kLanes : int(p.strips);
    const int lane_byte = threadIdx.x % S::kLanes * S::kLaneBytes;

    // A strip that overhangs dY multiplies X by zeros, which is harmless unless X is not finite.
    // Testing each product would slow every call, so a block that ends with a NaN starts again.
#pragma unroll 1
    for (bool is_careful = false;; is_careful = true) {
      PatchSums sums = {};
      Sums bias = {};
#pragma unroll 1
      for (int tile = partition; tile < int(p.tiles); tile += int(p.partitions)) {
        int digits = tile;
        const Spot left = p.columns.tile(digits, kStripColumns);
        const Spot top = p.rows.tile(digits, kStripRows);
        load(p, channel, frame_tap, top, r.chunk, left, s.chunk);
#pragma unroll 1
        for (int strip = team; strip < int(p.strips); strip += int(p.warps) * kTeamsInWarp) {
          digits = strip;
          const Spot column = p.columns.strip(digits, kStripColumns);
          const Spot row = p.rows.strip(digits, kStripRows);
          const int height = min(kStripRows, p.rows.room(top, row));
          if (height <= 0 || p.columns.room(left, column) <= 0) continue;
          const int x = lane_byte + p.x.byte(p.x.rows.index(row, r.phase) + r.tap,
                                             p.x.columns.index(column, s.phase) + s.tap);
          const int i = p.dy.rows.index(row, 0), j = p.dy.columns.index(column, 0);
          if (sums_bias && is_first_patch) {
            add_gradient(p, bias, p.dy.byte(i, j) + lane_byte, height);
          }
          if (is_careful) {
            add_pixels(p, sums, x, i, j, r.taps, s.taps, height);
          } else {
            add_strip(p, sums, x, p.dy.byte(i, j) + lane_byte, r.taps, s.taps, height);
          }
        }
        if (is_careful) __syncthreads();  // it read the tables that the next tile overwrites
      }

      bool has_nan = false;
#pragma unroll
      for (int t = 0; t < kPatchTaps * S::kPack; ++t) {
        has_nan |= isnan(sums[t / S::kPack / kMostTaps][t / S::kPack % kMostTaps].at[t % S::kPack]);
      }
      if (__syncthreads_or(has_nan && !is_careful)) continue;
      if (sums_bias) write_bias(p, bias, channel, partition);
      return write(p, sums, frame_tap, r, s, channel, partition);
    }
  }
};

}  // namespace cutlass_conv::depthwise
