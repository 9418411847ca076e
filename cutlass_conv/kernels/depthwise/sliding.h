// Depthwise fprop and unit-stride dgrad for the common square filters, in 16-bit types. A thread
// holds two channels' filters in registers, and slides down a band of `kColumns` outputs. It reads
// and widens each row of the source once, and adds it to every row of sums that it reaches.
// Adjacent lanes have adjacent channels, so the rows come straight from global memory.
#pragma once

#include "depthwise/epilogue.h"

namespace cutlass_conv::depthwise {

template <class Epilogue>
struct SlidingParams {
  Tensor source;
  int64_t height, width, pad_h, pad_w;
  const void* filter;  // packed, so that a pair of channels is a run of 4-byte words
  // Digits of a thread's number, fastest first; the rest is the image.
  Divisor pairs, bands, segments;
  int64_t images;
  int64_t rows;  // of the target, in a segment
  Target target;
  Epilogue epilogue;
};

template <class Functor, int kSide, int kStride, int kColumns, bool kIsDgrad>
struct Sliding {
  using Params = SlidingParams<typename Functor::Arguments>;
  using S = Slab<typename Functor::Element>;
  using Sums = typename S::Sums;

  static constexpr int kTaps = kSide * kSide;
  static constexpr int kReach = (kColumns - 1) * kStride + kSide;  // along a row of the source
  static constexpr int kOpen = (kSide + kStride - 1) / kStride;    // rows of sums
  using Rows = uint32_t[kStride][kReach];

  // The block reads its filters in order, and each thread then takes its own from shared memory.
  static CUTLASS_CONV_DEVICE void load_filter(const Params& p, int pair, Sums (&filter)[kTaps]) {
    const int pairs = p.pairs.value;
    int block = blockIdx.x * kThreads;
    const int first = p.pairs.divmod(block), count = min(pairs, kThreads) * kTaps;
    uint32_t words[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const uint32_t place = i * kThreads + threadIdx.x, word = first * kTaps + place;
      const uint32_t wrapped = min(word, word - pairs * kTaps);
      load_if(place < count, static_cast<const uint32_t*>(p.filter) + wrapped, words[i]);
    }
#pragma unroll
    for (int i = 0; i < kTaps; ++i)
      shared_at<uint32_t>(4 * (i * kThreads + threadIdx.x)) = words[i];
    __syncthreads();
    const int own = (pair - first + (pair < first ? pairs : 0)) * kTaps;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const Sums two = S::widen(shared_at<uint32_t>(4 * (own + i)));
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int tap = (2 * i + e) % kTaps;
        filter[kIsDgrad ? kTaps - 1 - tap : tap].at[(2 * i + e) / kTaps] = two.at[e];
      }
    }
  }

  // Starts the loads of `kStride` rows from `top` on, and moves `row` past them. Bit `j` of
  // `inside` is for column `j`.
  static CUTLASS_CONV_DEVICE void fetch(const Params& p, const char*& row, int top, uint32_t inside,
                                        Rows& rows) {
#pragma unroll
    for (int i = 0; i < kStride; ++i) {
      const uint32_t wanted = uint32_t(top + i) < uint32_t(p.height) ? inside : 0;
      const char* from = row;
      row += 2 * p.source.h;
#pragma unroll
      for (int j = 0; j < kReach; ++j, from += 2 * p.source.w) {
        rows[i][j] = 0;
        asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.b32 %0, [%2];}"
                     : "+r"(rows[i][j])
                     : "r"(wanted & 1 << j), "l"(from));
      }
    }
  }

  static CUTLASS_CONV_DEVICE void run(const Params& p) {
    int n = blockIdx.x * kThreads + threadIdx.x;
    const int pair = p.pairs.divmod(n), band = p.bands.divmod(n), segment = p.segments.divmod(n);
    const int rows = p.rows, h = segment * rows, w = band * kColumns;
    const int left = w * kStride - int(p.pad_w);
    int top = h * kStride - int(p.pad_h);
    uint32_t inside = 0;
#pragma unroll
    for (int j = 0; j < kReach; ++j)
      inside |= uint32_t(uint32_t(left + j) < uint32_t(p.width)) << j;
    if (n >= int(p.images)) inside = 0;
    const char* row = static_cast<const char*>(p.source.data) +
                      2 * (n * p.source.n + top * p.source.h + left * p.source.w + 2 * pair);
    Rows next;
    fetch(p, row, top, inside, next);

    Sums filter[kTaps];
    load_filter(p, pair, filter);
    if (n >= int(p.images)) return;
    const RowEpilogue<Functor, kColumns> epilogue(p.target, p.epilogue, 2 * pair);

    // At step i, `sums[d]` is for row i - d of the segment. The first product moves it along.
    Sums sums[kOpen][kColumns] = {};
#pragma unroll 1
    for (int i = 0; i < rows + kOpen - 1; ++i) {
      Sums x[kStride][kReach];
#pragma unroll
      for (int j = 0; j < kStride * kReach; ++j) {
        x[j / kReach][j % kReach] = S::widen(next[j / kReach][j % kReach]);
      }
      top += kStride;
      fetch(p, row, top, i < rows + kOpen - 2 ? inside : 0, next);
#pragma unroll
      for (int d = kOpen - 1; d >= 0; --d) {
        if (uint32_t(i - d) >= uint32_t(rows)) continue;
#pragma unroll
        for (int j = 0; j < kColumns; ++j) sums[d][j] = d ? sums[d - 1][j] : Sums{};
#pragma unroll
        for (int tap = d * kStride * kSide; tap < min(kTaps, (d + 1) * kStride * kSide); ++tap) {
#pragma unroll
          for (int j = 0; j < kColumns; ++j) {
            const Sums& value = x[tap / kSide % kStride][j * kStride + tap % kSide];
            S::add_product(sums[d][j], value, filter[tap]);
          }
        }
        if (d == kOpen - 1 && p.target.rows.holds(h + i - d)) {
          epilogue.write(sums[d][0].at, {n, 0, h + i - d, w});
        }
      }
    }
    if constexpr (Functor::kMeasures) epilogue.put_moments(n, segment * int(p.bands.value) + band);
  }
};

}  // namespace cutlass_conv::depthwise
