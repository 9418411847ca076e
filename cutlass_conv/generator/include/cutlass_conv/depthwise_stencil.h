// Depthwise fprop, and dgrad as the same stencil with the filter reversed. A stride splits the
// filter into phases: fprop adds them all into one output, and in dgrad each has its own outputs.
#pragma once

#include "cutlass_conv/depthwise_tile.h"
#include "cutlass_conv/epilogue.h"

namespace cutlass_conv::depthwise {

template <class Element, bool kIsDgrad>
struct Stencil {
  using S = Slab<Element>;
  using Sum = typename S::Sum;
  using Sums = typename S::Sums;
  using Run = typename S::Run;
  using WideRun = Vector<Sum, 16 / sizeof(Sum)>;
  using Strip = Sums[kStripRows][kStripColumns];

  // The padding keeps the 16-byte accesses of neighbouring lanes in different banks.
  static constexpr int kTapBytes = S::kSumBytes + 16;
  static constexpr int kStashBytes = S::kSumBytes + (S::kPack == 2 ? 16 : 0);

  struct Filter {
    const Element* data;
    Word first, k, r, s;  // an offset and strides, which are negative in dgrad
    Word channels;
    Divisor taps;  // of a chunk
    Word start;    // in shared memory
  };

  struct Params {
    Divisor slabs;
    Side rows, columns;
    Word strips;  // in a tile
    Word chunks;
    Divisor multiplier;
    Word members;  // of a group that a chunk holds, in dgrad
    Window<Element> source;
    Filter filter;
    Tensor target;
    Word channels;  // of the target, less its padding
    Track target_rows, target_columns;
    Epilogue epilogue;
  };

  // The part of the filter that shared memory holds.
  struct Part {
    Chunk rows, columns;
    int member = 0, members = 1;
  };

  // Neighbouring lanes take neighbouring taps, which is how PyTorch stores them.
  static CUTLASS_CONV_DEVICE void load_filter(const Params& p, const Part& part, int channel) {
    const Filter& filter = p.filter;
    const int taps = filter.taps.value, k_step = kIsDgrad ? int(p.multiplier.value) : 1;
#pragma unroll 1
    for (int i = threadIdx.x; i < part.members * kRunsInPixel * taps; i += kThreads) {
      int run = i, tap = filter.taps.peel(run);
      const int member = run / kRunsInPixel, offset = run % kRunsInPixel * S::kRun;
      const int to = int(filter.start) + (member * taps + tap) * kTapBytes + offset * sizeof(Sum);
      const int s = p.columns.depth.peel(tap), s_phase = p.columns.phases.peel(tap);
      const int r = p.rows.depth.peel(tap), r_phase = tap;
      if (s >= p.columns.taps(part.columns, s_phase) || r >= p.rows.taps(part.rows, r_phase)) {
        continue;
      }
      const int k = (channel + offset) * k_step + part.member + member;
      const Element* from = filter.data + filter.first + k * filter.k +
                            p.rows.filter_index(part.rows, r_phase, r) * filter.r +
                            p.columns.filter_index(part.columns, s_phase, s) * filter.s;
      Element values[S::kRun] = {};
#pragma unroll
      for (int e = 0; e < S::kRun; ++e) {
        if (k + e * k_step < int(filter.channels)) values[e] = from[e * k_step * filter.k];
      }
      constexpr int kWide = 16 / sizeof(Sum);
#pragma unroll
      for (int w = 0; w < S::kRun / kWide; ++w) {
        WideRun wide;
#pragma unroll
        for (int e = 0; e < kWide; ++e) wide.at[e] = Sum(values[w * kWide + e]);
        shared_at<WideRun>(to + 16 * w) = wide;
      }
    }
  }

  static CUTLASS_CONV_DEVICE Part load(const Params& p, int chunk, int channel, Spot row,
                                       Spot column) {
    Part part;
    part.columns = p.columns.chunk(chunk);
    part.rows = p.rows.chunk(chunk);
    if constexpr (kIsDgrad) {
      part.member = chunk * int(p.members);
      part.members = min(int(p.members), int(p.multiplier.value) - part.member);
    }
    p.source.chart(p.rows, row, part.rows, p.columns, column, part.columns);
    __syncthreads();
    const int own = channel + p.source.own_channel();
    if (kIsDgrad && p.multiplier.value > 1) {
      p.source.deal(channel, p.multiplier, part.member, part.members);
    } else {
      p.source.load(p.multiplier.quotient(own));
    }
    load_filter(p, part, channel);
    await_loads();
    if constexpr (!kIsDgrad) p.source.spread(own, p.multiplier);
    __syncthreads();
    return part;
  }

  // A patch of the filter, and the window's pixel that its first tap meets. All in bytes.
  struct Patch {
    int pixel, pixel_pitch, tap, tap_pitch;
  };

  // Each row of the window is read and widened once, for both rows of the strip.
  template <int kTaps>
  static CUTLASS_CONV_DEVICE void slide(Strip& sums, Patch at, int filter_rows, int height) {
#pragma unroll 1
    for (int i = 0; i < filter_rows + height - 1; ++i) {
      Sums x[kStripColumns + kTaps - 1];
      S::read(x, at.pixel);
#pragma unroll
      for (int row = 0; row < kStripRows; ++row) {
        if (row >= height || i < row || i >= filter_rows + row) continue;
#pragma unroll
        for (int s = 0; s < kTaps; ++s) {
          const Sums w = shared_at<Sums>(at.tap - row * at.tap_pitch + s * kTapBytes);
#pragma unroll
          for (int j = 0; j < kStripColumns; ++j) S::add_product(sums[row][j], x[j + s], w);
        }
      }
      at.pixel += at.pixel_pitch, at.tap += at.tap_pitch;
    }
  }

  // No width is padded with zero taps: that would carry a NaN to outputs that it does not reach.
  static CUTLASS_CONV_DEVICE void apply(Strip& sums, Patch at, int rows, int taps, int height) {
    if (rows <= 0) return;
#pragma unroll 1
    for (; taps >= kMostTaps; taps -= kMostTaps) {
      slide<kMostTaps>(sums, at, rows, height);
      at.pixel += kMostTaps * kPixelBytes, at.tap += kMostTaps * kTapBytes;
    }
    if (taps == 3) {
      slide<3>(sums, at, rows, height);
    } else if (taps < 3) {
      if (taps == 2) slide<2>(sums, at, rows, height);
      if (taps == 1) slide<1>(sums, at, rows, height);
    } else {
      if (taps == 4) slide<4>(sums, at, rows, height);
      if (taps == 5) slide<5>(sums, at, rows, height);
      if (taps == 6) slide<6>(sums, at, rows, height);
    }
  }

  // A strip's place in the target.
  struct Place {
    int n, h, w, height, channel;
  };

  // Sums cross the team through shared memory, so that each lane stores 16 bytes. Whole warps call.
  static CUTLASS_CONV_DEVICE void write(const Params& p, Strip& sums, Place at, Sums scale,
                                        Sums bias) {
    constexpr int kStep = S::kLanes / kRunsInPixel, kPasses = (kStripColumns + kStep - 1) / kStep;
    constexpr int kWide = 16 / sizeof(Sum);
    const int lane = threadIdx.x % S::kLanes, first = lane / kRunsInPixel;
    const int stash = threadIdx.x / S::kLanes * kStripColumns * kStashBytes;
    const int own = p.source.own_channel(), channel = at.channel + own;
    const int w = at.w + first * int(p.target_columns.step);
    const int w_step = kStep * int(p.target_columns.step);
    const Tensor& residual = p.epilogue.residual;
    const bool has_residual = !kIsDgrad && residual.data;

#pragma unroll 1
    for (int row = 0; row < min(kStripRows, int(p.rows.length)); ++row) {
      const int h = at.h + row * int(p.target_rows.step);
      const bool is_live = row < at.height && p.target_rows.holds(h) && channel < int(p.channels);
      auto is_stored = [&](int pass) {
        return is_live && first + pass * kStep < kStripColumns &&
               p.target_columns.holds(w + pass * w_step);
      };
      auto run_of = [&](const Tensor& t, int pass) {
        Element* pixel = static_cast<Element*>(t.data) + at.n * t.n + h * t.h + w * t.w;
        return reinterpret_cast<Run*>(pixel + channel + pass * w_step * t.w);
      };

      Run addends[kPasses] = {};
      if (has_residual) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (is_stored(pass)) addends[pass] = *run_of(residual, pass);
        }
      }
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kStripColumns; ++j) {
        Sums value = bias;
        S::add_product(value, sums[0][j], scale);
        shared_at<Sums>(stash + j * kStashBytes + lane * sizeof(Sums)) = value;
        sums[0][j] = sums[1][j];  // registers cannot be indexed by `row`
      }
      __syncwarp();

      Sum values[kPasses * S::kRun];
#pragma unroll
      for (int i = 0; i < kPasses * S::kRun; i += kWide) {
        const int j = min(first + i / S::kRun * kStep, kStripColumns - 1);
        const int from = stash + j * kStashBytes + (own + i % S::kRun) * sizeof(Sum);
        const WideRun wide = shared_at<WideRun>(from);
#pragma unroll
        for (int e = 0; e < kWide; ++e) values[i + e] = wide.at[e];
      }
      if (has_residual) {
#pragma unroll
        for (int i = 0; i < kPasses * S::kRun; ++i) {
          values[i] += S::widen(addends[i / S::kRun].at[i % S::kRun / S::kPack]).at[i % S::kPack];
        }
      }
      if constexpr (!kIsDgrad) {
        activate<kPasses * S::kRun>(values, p.epilogue.activation, Sum(p.epilogue.slope));
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        Run run;
#pragma unroll
        for (int e = 0; e < S::kRun; e += S::kPack) {
          run.at[e / S::kPack] = S::narrow(values + pass * S::kRun + e);
        }
        if (is_stored(pass)) *run_of(p.target, pass) = run;
      }
    }
  }

  static CUTLASS_CONV_DEVICE Sums per_channel(const Params& p, const ChannelVector& vector,
                                              int channel, Sum absent) {
    Sums values;
#pragma unroll
    for (int e = 0; e < S::kPack; ++e) {
      const bool exists = channel + e < int(p.channels);
      values.at[e] = exists ? vector.load<Element>(channel + e, absent) : absent;
    }
    return values;
  }

  // In dgrad each phase starts one pixel before the last. Those that would start outside the
  // tensor start a position later.
  static CUTLASS_CONV_DEVICE int delay(const Track& target, int phase) {
    return kIsDgrad && phase > int(target.origin);
  }

  static CUTLASS_CONV_DEVICE void run(const Params& p) {
    const int lane = threadIdx.x % S::kLanes;
    int block = blockIdx.x;
    const int channel = p.slabs.peel(block) * S::kChannels;
    const Spot left = p.columns.tile(block, kStripColumns), top = p.rows.tile(block, kStripRows);
    const Sums scale = per_channel(p, p.epilogue.scale, channel + lane * S::kPack, 1);
    const Sums bias = per_channel(p, p.epilogue.bias, channel + lane * S::kPack, 0);
    const int phases = int(p.rows.phases.value) * int(p.columns.phases.value);
    const int tap_pitch = int(p.columns.phases.value) * int(p.columns.depth.value) * kTapBytes;

    Part part;
    bool is_loaded = false;
#pragma unroll 1
    for (int first = 0; first < int(p.strips); first += S::kTeams) {
      int index = first + threadIdx.x / S::kLanes;
      const bool exists = index < int(p.strips);
      const Spot column = p.columns.strip(index, kStripColumns);
      const Spot row = p.rows.strip(index, kStripRows);
      const bool is_live = exists && p.columns.room(left, column) > 0;
      const int height = is_live ? min(kStripRows, p.rows.room(top, row)) : 0;

      auto add_phase = [&](Strip& sums, int r, int s, int member) {
        const int i = p.source.rows.index(row, kIsDgrad ? 0 : r) + delay(p.target_rows, r);
        const int j = p.source.columns.index(column, kIsDgrad ? 0 : s) + delay(p.target_columns, s);
        const int tap = member * int(p.filter.taps.value) + s * int(p.columns.depth.value);
        const Patch at = {member * int(p.source.bytes) + p.source.byte(i, j) + lane * S::kLaneBytes,
                          int(p.source.pitch),
                          int(p.filter.start) + tap * kTapBytes +
                              r * int(p.rows.depth.value) * tap_pitch + lane * int(sizeof(Sums)),
                          tap_pitch};
        apply(sums, at, p.rows.taps(part.rows, r), p.columns.taps(part.columns, s), height);
      };

#pragma unroll 1
      for (int phase = 0; phase < (kIsDgrad ? phases : 1); ++phase) {
        int r = phase;
        const int s = p.columns.phases.peel(r);
        Strip sums = {};
#pragma unroll 1
        for (int chunk = 0; chunk < int(p.chunks); ++chunk) {
          if (!is_loaded) part = load(p, chunk, channel, top, left);
          is_loaded = p.chunks == 1;
          if (height <= 0) continue;
#pragma unroll 1
          for (int i = 0; i < (kIsDgrad ? part.members : phases); ++i) {
            if constexpr (kIsDgrad) {
              add_phase(sums, r, s, i);
            } else {
              int row_phase = i;
              const int column_phase = p.columns.phases.peel(row_phase);
              add_phase(sums, row_phase, column_phase, 0);
            }
          }
        }
        int n = top.line + row.line;
        const int i = top.position + row.position + delay(p.target_rows, r);
        const int j = left.position + column.position + delay(p.target_columns, s);
        const int h = p.target_rows.template at<int>(p.rows.lattices.peel(n), r, i);
        const int w = p.target_columns.template at<int>(left.line + column.line, s, j);
        write(p, sums, {n, h, w, height, channel}, scale, bias);
      }
    }
  }
};

}  // namespace cutlass_conv::depthwise
