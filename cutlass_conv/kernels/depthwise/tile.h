// What the depthwise kernels share: how a block finds its tile, and brings the window of pixels
// that it needs into shared memory. `tiling.py` explains the geometry.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/arguments.h"
#include "common/entry.h"

namespace cutlass_conv::depthwise {

constexpr int kThreads = 128;
constexpr int kPixelBytes = 64;  // a block works on one slab of so many bytes of channels
constexpr int kRunsInPixel = kPixelBytes / 16;
// A thread keeps a strip of outputs in registers. Seven divides the usual maps, and being odd it
// puts the strips of a warp's two halves in different banks.
constexpr int kStripRows = 2, kStripColumns = 7;
constexpr int kMostTaps = 7;  // along a row, in one unrolled step

// Starts to fill 16 bytes of shared memory: `taken` of them from `from`, and the rest with zeros.
CUTLASS_CONV_DEVICE void copy_async(int to, const void* from, int taken, bool is_wanted) {
  const uint32_t address = uint32_t(__cvta_generic_to_shared(dynamic_shared<char>())) + to;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}"
      :
      : "r"(address), "l"(__cvta_generic_to_global(from)), "r"(taken), "r"(int(is_wanted)));
}

// Waits for this thread's own loads.
CUTLASS_CONV_DEVICE void await_loads() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;\ncp.async.wait_group 0;" ::: "memory");
#else
  asm volatile("" ::: "memory");  // what was stored as one type is read as another
#endif
}

// A team of lanes spans a slab, and each lane computes on the channels of one 4-byte bank.
template <class Element>
struct Slab {
  using Sum = std::conditional_t<std::is_same_v<Element, double>, double, float>;
  using Bits = std::conditional_t<sizeof(Element) == 2, uint16_t, Element>;
  static constexpr int kChannels = kPixelBytes / sizeof(Element);
  static constexpr int kRun = 16 / sizeof(Element);
  static constexpr int kPack = sizeof(Element) == 2 ? 2 : 1;
  static constexpr int kLanes = kChannels / kPack, kLaneBytes = kPixelBytes / kLanes;
  static constexpr int kTeams = kThreads / kLanes;
  static constexpr int kSumBytes = kChannels * sizeof(Sum);
  using Packed = std::conditional_t<kPack == 2, uint32_t, Element>;
  using Sums = Vector<Sum, kPack>;
  static constexpr int kWideRun = 16 / sizeof(Sum);
  using WideRun = Vector<Sum, kWideRun>;
  using Run = Vector<Packed, kRun / kPack>;

  static CUTLASS_CONV_DEVICE Sums widen(Packed packed) {
    Sums sums;
    if constexpr (std::is_same_v<Element, __half>) {
      asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
          : "=f"(sums.at[0]), "=f"(sums.at[1])
          : "r"(packed));
    } else if constexpr (kPack == 2) {
      sums = {__uint_as_float(packed << 16), __uint_as_float(packed & 0xffff0000)};
    } else {
      sums = {packed};
    }
    return sums;
  }

  // A lane's share of adjacent pixels of a window.
  template <int kCount>
  static CUTLASS_CONV_DEVICE void read(Sums (&values)[kCount], int byte) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = widen(shared_at<Packed>(byte + i * kPixelBytes));
  }

  static CUTLASS_CONV_DEVICE void add_product(Sums& sums, const Sums& a, const Sums& b) {
#pragma unroll
    for (int e = 0; e < kPack; ++e) sums.at[e] = fma(a.at[e], b.at[e], sums.at[e]);
  }
};

// Where a tile starts in the image, or a strip in its tile.
struct Spot {
  int line, position;
};

// Where a chunk starts in the filter.
struct Chunk {
  int phase = 0, tap = 0;
};

// How one axis is cut up. The methods take their digits off a flat index.
struct Side {
  Divisor lattices;  // lines in an image
  int64_t lines, length;
  Divisor tiles, bundles;       // along a line, and across the lines
  Divisor strips, tile_lines;   // the same, for the strips of a tile
  int64_t period, whole, rest;  // the filter has period * whole + rest taps
  Divisor phases, depth;        // of a chunk: its phases, and its taps in each
  Divisor phase_chunks, tap_chunks;

  CUTLASS_CONV_DEVICE Spot tile(int& index, int strip_size) const {
    const int position = tiles.divmod(index) * int(strips.value) * strip_size;
    return {bundles.divmod(index) * int(tile_lines.value), position};
  }
  CUTLASS_CONV_DEVICE Spot strip(int& index, int strip_size) const {
    const int position = strips.divmod(index) * strip_size;
    return {tile_lines.divmod(index), position};
  }
  CUTLASS_CONV_DEVICE Chunk chunk(int& index) const {
    const int phase = phase_chunks.divmod(index) * int(phases.value);
    return {phase, tap_chunks.divmod(index) * int(depth.value)};
  }
  // Positions from a strip's first to the end of its line. A strip with none does not exist.
  CUTLASS_CONV_DEVICE int room(Spot tile, Spot strip) const {
    return tile.line + strip.line < int(lines) ? int(length) - tile.position - strip.position : 0;
  }
  // The taps that a chunk has in one of its phases.
  CUTLASS_CONV_DEVICE int taps(Chunk chunk, int phase) const {
    const int all = int(whole) + (chunk.phase + phase < int(rest));
    return min(int(depth.value), all - chunk.tap);
  }
  CUTLASS_CONV_DEVICE int filter_index(Chunk chunk, int phase, int tap) const {
    return chunk.phase + phase + (chunk.tap + tap) * int(period);
  }
};

// Where the positions of the lines lie along one axis of a tensor.
struct Track {
  int64_t size, origin, per_lattice, per_phase, step;

  template <class Int>
  CUTLASS_CONV_DEVICE Int at(int lattice, int phase, int position) const {
    return Int(origin) + lattice * Int(per_lattice) + phase * Int(per_phase) + position * Int(step);
  }
  template <class Int>
  CUTLASS_CONV_DEVICE bool holds(Int coordinate) const {
    return std::make_unsigned_t<Int>(coordinate) < std::make_unsigned_t<Int>(size);
  }
};

// The depth axis, in 3D. Each frame of the target is an image of its own, and each tap along this
// axis is a chunk of its own, which reads one frame of the source.
struct Frames {
  Divisor count;  // of the target
  int64_t size, origin, step, per_tap;
};

// One axis of a window: for each of the tile's lines, `phases` runs of `held` positions.
struct Extent {
  Track track;
  Divisor held, phases, count;
  int64_t table;  // in shared memory: each position's offset in the tensor

  // Even a sum of two is negative.
  static constexpr int64_t kOutside = -(int64_t(1) << 61);

  // `image_offset(image)` is in bytes, or `kOutside`.
  template <class ImageOffset>
  CUTLASS_CONV_DEVICE void chart(int thread, const Side& side, Spot tile, Chunk chunk,
                                 int64_t bytes, ImageOffset image_offset) const {
#pragma unroll 1
    for (int i = thread; i < int(count.value); i += kThreads) {
      int line = i;
      const int position = tile.position + chunk.tap + held.divmod(line);
      const int phase = chunk.phase + phases.divmod(line);
      int image = line += tile.line;
      const int64_t at = track.at<int64_t>(side.lattices.divmod(image), phase, position);
      const bool is_inside = line < int(side.lines) && track.holds(at);
      shared_at<int64_t>(int(table) + 8 * i) =
          is_inside ? image_offset(image) + at * bytes : kOutside;
    }
  }
  CUTLASS_CONV_DEVICE int64_t offset(int i) const { return shared_at<int64_t>(int(table) + 8 * i); }
  CUTLASS_CONV_DEVICE int index(Spot strip, int phase) const {
    return (strip.line * int(phases.value) + phase) * int(held.value) + strip.position;
  }
};

// The pixels of a tensor that a tile reads, with zeros where they lie outside it. Strides and
// dilation are undone on the way in, so that the arithmetic always walks adjacent pixels.
template <class Element>
struct Window {
  using S = Slab<Element>;
  using Run = typename S::Run;
  using Bits = typename S::Bits;

  Tensor tensor;
  int64_t channels;
  Frames frames;
  Extent rows, columns;
  int64_t start, pitch, bytes;  // in shared memory

  // A barrier must follow, before the loads.
  template <int kRank>
  CUTLASS_CONV_DEVICE void chart(int frame_tap, const Side& down, Spot row, Chunk row_chunk,
                                 const Side& across, Spot column, Chunk column_chunk) const {
    constexpr int64_t kSize = sizeof(Element);
    rows.chart(threadIdx.x, down, row, row_chunk, tensor.h * kSize, [&](int image) {
      if constexpr (kRank == 2) return image * (tensor.n * kSize);
      const int64_t frame =
          frames.origin + frames.count.divmod(image) * frames.step + frame_tap * frames.per_tap;
      const bool is_inside = uint64_t(frame) < uint64_t(frames.size);
      return is_inside ? (image * tensor.n + frame * tensor.d) * kSize : Extent::kOutside;
    });
    columns.chart(kThreads - 1 - threadIdx.x, across, column, column_chunk, tensor.w * kSize,
                  [](int) { return 0; });
  }

  CUTLASS_CONV_DEVICE int byte(int row, int column) const {
    return int(start) + row * int(pitch) + column * kPixelBytes;
  }
  CUTLASS_CONV_DEVICE int pixels() const {
    return int(rows.count.value) * int(columns.count.value);
  }

  // The slab's channel that starts this thread's 16 bytes of each pixel.
  static CUTLASS_CONV_DEVICE int own_channel() { return threadIdx.x % kRunsInPixel * S::kRun; }

  // Starts to copy the channels from `begin` to `last`, of the slab that starts at `slab_channel`.
  CUTLASS_CONV_DEVICE void load(int slab_channel, int begin, int last) const {
    const int channel = slab_channel + own_channel();
    const bool is_needed = channel + S::kRun > begin && channel <= min(last, int(channels) - 1);
    constexpr int kBatch = 4, kStep = kThreads / kRunsInPixel;
    const char* base = static_cast<const char*>(tensor.data);
    base += channel * sizeof(Element);
#pragma unroll 1
    for (int first = threadIdx.x / kRunsInPixel; first < pixels(); first += kBatch * kStep) {
      int64_t from[kBatch];
      int to[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        int row = min(first + b * kStep, pixels() - 1);
        const int column = columns.count.divmod(row);
        from[b] = rows.offset(row) + columns.offset(column);
        to[b] = byte(row, column) + own_channel() * sizeof(Element);
      }
      auto exists = [&](int b) { return first + b * kStep < pixels(); };
      auto is_read = [&](int b) { return from[b] >= 0 && is_needed; };
#if __CUDA_ARCH__ >= 800
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        copy_async(to[b], base + (is_read(b) ? from[b] : 0), is_read(b) ? 16 : 0, exists(b));
      }
#else
      Run runs[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (is_read(b) && exists(b)) runs[b] = *reinterpret_cast<const Run*>(base + from[b]);
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (exists(b)) shared_at<Run>(to[b]) = runs[b];
      }
#endif
    }
  }

  // The inputs of a slab of outputs all lie in one slab.
  CUTLASS_CONV_DEVICE void load_inputs(int slab_channel, const Divisor& multiplier) const {
    const int begin = multiplier.quotient(slab_channel);
    load(begin & -S::kChannels, begin, multiplier.quotient(slab_channel + S::kChannels - 1));
  }

  // Gives each output channel of the slab its own copy of its input channel, once it has arrived.
  CUTLASS_CONV_DEVICE void spread(int slab_channel, const Divisor& multiplier) const {
    if (multiplier.value == 1) return;
    // Or the compiler hoists the divisions out of this branch, and every strip pays for them.
    asm volatile("" : "+r"(slab_channel));
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < pixels(); first += kThreads / kRunsInPixel) {
      int row = first + threadIdx.x / kRunsInPixel;
      const bool exists = row < pixels();
      const int column = columns.count.divmod(row), pixel = byte(row, column);
      Vector<Bits, S::kRun> run;
#pragma unroll
      for (int e = 0; e < S::kRun; ++e) {
        const int input =
            multiplier.quotient(slab_channel + own_channel() + e) & (S::kChannels - 1);
        if (exists) run.at[e] = shared_at<Bits>(pixel + input * sizeof(Element));
      }
      __syncwarp();
      if (exists) shared_at<decltype(run)>(pixel + own_channel() * sizeof(Element)) = run;
    }
  }

  // The reverse, for dgrad. Deals the members of the groups from `group` on out to one copy of the
  // window each, if they are among the `count` from `first`.
  CUTLASS_CONV_DEVICE void deal(int group, const Divisor& multiplier, int first, int count) const {
    const int members = multiplier.value, begin = group * members;
    const int end = min(begin + S::kChannels * members, int(channels));
#pragma unroll 1
    for (int i = threadIdx.x / kRunsInPixel; i < pixels(); i += kThreads / kRunsInPixel) {
      int row = i;
      const int column = columns.count.divmod(row);
      const int64_t from = rows.offset(row) + columns.offset(column);
#pragma unroll 1
      for (int k = begin + own_channel(); k < end; k += S::kChannels) {
        int channel = k - begin, member = multiplier.divmod(channel);
        const int ahead = first - member + (first < member ? members : 0);
        if (ahead >= S::kRun && ahead + count <= members) continue;
        Vector<Bits, S::kRun> run = {};
        if (from >= 0) {
          const char* pixel = static_cast<const char*>(tensor.data) + from;
          run = *reinterpret_cast<const Vector<Bits, S::kRun>*>(pixel + k * sizeof(Element));
        }
#pragma unroll
        for (int e = 0; e < S::kRun; ++e) {
          if (member >= first && member < first + count) {
            const int copy = (member - first) * int(bytes);
            shared_at<Bits>(copy + byte(row, column) + channel * sizeof(Element)) = run.at[e];
          }
          if (++member == members) member = 0, ++channel;
        }
      }
    }
  }
};

}  // namespace cutlass_conv::depthwise
