// The epilogue of the 2.x kernels. CUTLASS's iterators pass the sums through shared memory, so that
// a thread gets adjacent channels. This fetches their operands, and stores at any pixel strides.
#pragma once

#include "common/entry.h"
#include "common/epilogue.h"
#include "common/predicated.h"
#include "cutlass/array.h"

namespace cutlass_conv {

// Row i of the GEMM is a pixel of `tensor`, and column j a channel.
struct GemmOutput {
  Tensor tensor;
  int64_t images;
  Divisor frames;
  Divisor rows[2], columns[2];  // pixels in an image; the second is for a phase that has one fewer
  int64_t channels;             // in one group: the columns beyond are padding
  int64_t group_stride, partition_stride;
  int64_t channel_stride;  // if not 1, the tile is for `write_planar_tile`
  int64_t is_aligned;      // the outputs and the whole operands can be accessed in vectors
};

// The pixels that a block's rows stand for: all of them, but in a strided dgrad.
struct Phase {
  int h = 0, w = 0, step_h = 1, step_w = 1;
  bool is_short_h = false, is_short_w = false;
};

#ifdef __CUDACC__

// The pixel that a row of the GEMM stands for.
template <int kRank>
CUTLASS_DEVICE Pixel pixel_at(const GemmOutput& out, const Phase& phase, int row) {
  const int w = out.columns[phase.is_short_w].divmod(row) * phase.step_w + phase.w;
  const int h = out.rows[phase.is_short_h].divmod(row) * phase.step_h + phase.h;
  const int d = kRank == 3 ? out.frames.divmod(row) : 0;
  return {row, d, h, w};
}

// Measures a tile that the block has written, and that is still in L2. A lane takes 16 bytes of a
// row, and its neighbour the rest of the sector.
template <class Functor, class Tile, int kRank, int kWarps, class Block>
CUTLASS_DEVICE void measure_written(const GemmOutput& out, const typename Functor::Arguments& args,
                                    const Block& block, int warp) {
  using Element = typename Functor::Element;
  using Sum = typename Functor::Sum;
  const Slots<Sum>& slots = args.moments;
  constexpr int kWidth = 16 / sizeof(Element);
  const Phase& phase = block.phase;
  const int pixels = int(out.frames.value) * int(out.rows[phase.is_short_h].value) *
                     int(out.columns[phase.is_short_w].value);
  const TileRows rows{block.row, pixel_at<kRank>(out, phase, block.row).n, pixels, int(out.images),
                      block.partition * int(slots.slots)};
  const int channels = out.channels, first = block.group * channels;
  const int end = min(block.column + Tile::kN, channels);
  __syncthreads();
#pragma unroll 1
  for (int start = block.column + warp * 2 * kWidth; start < end; start += kWarps * 2 * kWidth) {
    const int column = start + threadIdx.x % 2 * kWidth;
    auto load = [&](const auto& t, Pixel at, Sum* values) {
      const Element* from = static_cast<const Element*>(t.data) + first + min(column, end - kWidth);
      Packed<Element, kWidth> run;
      load_if(true, from + at.offset(t), run);
      widen_run<Element, kWidth>(run, values);
    };
    measure_tile<Tile::kM, 2, kWidth, 1, Functor::kIsGradient>(
        slots, rows, first + column, first + end,
        [&](int row, Sum* values) {
          const Pixel at = pixel_at<kRank>(out, phase, block.row + row);
          load(out.tensor, at, values);
          if constexpr (Functor::kIsGradient) {
            load(args.operands[Functor::kNormInput], at, values + kWidth);
          }
        },
        [&](int image, int channel) { return Functor::mean(args, image, channel); });
  }
}

// A step is the rows that CUTLASS's iterators move at once. The mainloop's stages are free by now,
// and their `kSharedBytes` hold several steps between two barriers.
template <class Stock, class Functor, int kRank, int kSharedBytes, bool kIsAlwaysAligned>
class TileEpilogue {
  using Map = typename Stock::OutputTileIterator::ThreadMap;
  using Element = typename Functor::Element;
  using Sum = typename Functor::Sum;
  using Buffer = typename Stock::SharedStorage;

  static constexpr int kWidth = Map::kElementsPerAccess;
  static constexpr int kColumns = Map::Iterations::kColumn;
  static constexpr int kRows =
      Map::Iterations::kRow * Map::Iterations::kGroup * Map::Iterations::kCluster;
  static constexpr int kRuns = kRows * kColumns, kSteps = Stock::OutputTileIterator::kIterations;
  static constexpr int kBuffers = kSharedBytes / sizeof(Buffer);
  using Run = Packed<Element, kWidth>;

  // The `kLanes` adjacent lanes that span a row have all their rows in common. So each works out
  // the offsets of only `kHeld` of those, and gets the others by a shuffle.
  static constexpr int kLanes = Map::Detail::kAccessWidth;
  static constexpr int kHeld = (kSteps * kRows + kLanes - 1) / kLanes;
  static_assert(32 % kLanes == 0);
  using Offsets = int[kHeld];  // negative for a row past the last

  struct Stash : Stock::Base {
    using Stock::Base::warp_tile_iterator_;
    CUTLASS_DEVICE Stash(Buffer& buffer, int thread, int warp)
        : Stock::Base(buffer, thread, warp, thread % 32) {}
  };

  const GemmOutput& out_;
  const typename Functor::Arguments& args_;
  int channel_, channels_left_;  // from this thread's first
  Sum per_channel_[Functor::kSlots][kColumns * kWidth];
  Offsets operand_offsets_[Functor::kSlots], output_offsets_[Functor::kOutputs];

  // Row `i` of a thread's share of one step, counted from its first.
  static CUTLASS_DEVICE int row_offset(int i) {
    int group = i / Map::Iterations::kRow;
    return i % Map::Iterations::kRow * Map::Delta::kRow +
           group % Map::Iterations::kGroup * Map::Delta::kGroup +
           group / Map::Iterations::kGroup * Map::Delta::kCluster;
  }
  // The channel of a thread's value `i` of one step, counted from its first.
  static CUTLASS_DEVICE int column_offset(int i) {
    return i / kWidth % kColumns * Map::Delta::kColumn + i % kWidth;
  }

  template <int kOutput>
  CUTLASS_DEVICE const Tensor& output() const {
    return kOutput ? args_.second_output : out_.tensor;
  }

  template <class Steps>
  CUTLASS_DEVICE void find_offsets(Steps steps, const Phase& phase, int thread) {
    const int first = steps.thread_start_row();
    int rows[kHeld] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step, ++steps) {
#pragma unroll
      for (int i = step * kRows / kLanes; i * kLanes < (step + 1) * kRows; ++i) {
        if (i * kLanes + thread % kLanes >= step * kRows)
          rows[i] = steps.thread_start_row() - first;
      }
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int row = first + rows[i] + row_offset(uint32_t(i * kLanes + thread % kLanes) % kRows);
      const Pixel at = pixel_at<kRank>(out_, phase, row);
      auto offset = [&](const auto& t) { return at.n < int(out_.images) ? int(at.offset(t)) : -1; };
      for_each<Functor::kOperands>(
          [&](auto j) { operand_offsets_[j][i] = offset(args_.operands[j]); });
      for_each<Functor::kOutputs>([&](auto j) { output_offsets_[j][i] = offset(output<j>()); });
    }
  }

  // Calls `access(i, is_inside, address, size)` for each run of a step, or for each element where
  // vectors will not do. `i` is the place of its first value in the step.
  template <class Access>
  CUTLASS_DEVICE void visit(const void* data, int64_t start, const Offsets& offsets, int step,
                            Access access) const {
    Element* first = static_cast<Element*>(const_cast<void*>(data)) + start;
    Element* rows[kRows];
    int counts[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int place = step * kRows + i;
      const int offset = __shfl_sync(~0u, offsets[place / kLanes], place % kLanes, kLanes);
      // One instruction, where the compiler would take two or three.
      asm("mad.wide.u32 %0, %1, %2, %3;"
          : "=l"(rows[i])
          : "r"(offset), "n"(int(sizeof(Element))), "l"(first));
      counts[i] = offset >= 0 ? channels_left_ : 0;
    }
    auto each = [&](auto size) {
#pragma unroll
      for (int i = 0; i < kRuns * kWidth; i += size) {
        const int row = i / (kColumns * kWidth), column = column_offset(i);
        access(i, column < counts[row], rows[row] + column, size);
      }
    };
    if (kWidth == 1 || kIsAlwaysAligned || out_.is_aligned) {
      each(std::integral_constant<int, kWidth>{});
    } else {
      each(std::integral_constant<int, 1>{});
    }
  }

  template <int kIndex>
  CUTLASS_DEVICE void load(int step, const Pixel (&pixels)[kRows], Sum* values) const {
    if constexpr (Functor::template kAccess<kIndex> == Access::kWhole) {
      Run runs[kRuns];
      auto fetch = [&](int i, bool is_inside, const Element* from, auto size) {
        Run& run = runs[i / kWidth];
        if constexpr (size == kWidth) {
          load_if(is_inside, from, run);
        } else if constexpr (sizeof(Element) == 2) {
          uint16_t bits;
          load_if(is_inside, from, bits);
          uint32_t& pair = run.at[i % kWidth / 2];
          pair = i % 2 ? pair | uint32_t(bits) << 16 : bits;
        } else {
          load_if(is_inside, from, run.at[i % kWidth]);
        }
      };
      visit(args_.operands[kIndex].data, channel_, operand_offsets_[kIndex], step, fetch);
#pragma unroll
      for (int i = 0; i < kRuns; ++i) widen_run<Element, kWidth>(runs[i], values + i * kWidth);
    } else {
#pragma unroll
      for (int i = 0; i < kRuns * kWidth; ++i) {
        const Pixel at = pixels[i / (kColumns * kWidth)];
        if constexpr (Functor::template kAccess<kIndex> == Access::kPerChannel) {
          values[i] = per_channel_[kIndex][i % (kColumns * kWidth)];
        } else if (at.n < int(out_.images) && column_offset(i) < channels_left_) {
          values[i] = Functor::template element<kIndex>(args_, at, channel_ + column_offset(i));
        } else {
          values[i] = 0;
        }
      }
    }
  }

  template <int kOutput>
  CUTLASS_DEVICE void store(int step, const Sum* values, int64_t start) const {
    Run runs[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      runs[i] = round_run<Functor, kOutput, kWidth>(values + i * kWidth);
    auto put = [&](int i, bool is_inside, Element* to, auto size) {
      const Run& run = runs[i / kWidth];
      if constexpr (size == kWidth) {
        store_if(is_inside, to, run);
      } else if constexpr (sizeof(Element) == 2) {
        store_if(is_inside, to, uint16_t(run.at[i % kWidth / 2] >> i % 2 * 16));
      } else {
        store_if(is_inside, to, run.at[i % kWidth]);
      }
    };
    visit(output<kOutput>().data, start, output_offsets_[kOutput], step, put);
  }

 public:
  CUTLASS_DEVICE TileEpilogue(const GemmOutput& out, const typename Functor::Arguments& args)
      : out_(out), args_(args) {}

  template <class Block>
  CUTLASS_DEVICE void write(const typename Stock::AccumulatorTile& tile, const Block& block,
                            int partition, int thread, int warp) {
    // The stock row-major iterator serves only to say which rows each step holds.
    cutlass::epilogue::threadblock::PredicatedTileIterator<Map, typename Stock::ElementOutput>
        steps({}, nullptr, {0, 0}, thread, {block.row, block.column});
    const int column = steps.thread_start_column();
    const int64_t start =
        block.group * out_.group_stride + partition * out_.partition_stride + column;
    channel_ = block.group * int(out_.channels) + column;
    channels_left_ = int(out_.channels) - column;
    for_each<Functor::kOperands>([&](auto i) {
      if constexpr (Functor::template kAccess<i> == Access::kPerChannel) {
        // A thread beyond the last channel reads that one, which saves a test for each.
        int channels[kColumns * kWidth];
#pragma unroll
        for (int j = 0; j < kColumns * kWidth; ++j) {
          channels[j] = channel_ + min(column_offset(j), channels_left_ - 1);
        }
        Functor::template per_channel<i>(args_, channels, per_channel_[i]);
      }
    });

    find_offsets(steps, block.phase, thread);

    Buffer* buffers = dynamic_shared<Buffer>();
    typename Stock::AccumulatorFragmentIterator fragments(tile);
#pragma unroll
    for (int step = 0; step < kSteps; ++step, ++steps) {
      if (step % kBuffers == 0) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kBuffers && step + i < kSteps; ++i, ++fragments) {
          typename Stock::AccumulatorFragmentIterator::Fragment fragment;
          fragments.load(fragment);
          Stash(buffers[i], thread, warp).warp_tile_iterator_.store(fragment);
        }
        __syncthreads();
      }
      Pixel pixels[kRows];  // only a strided operand needs them
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        pixels[i] = pixel_at<kRank>(out_, block.phase, steps.thread_start_row() + row_offset(i));
      }
      typename Stock::SharedLoadIterator::Fragment sums;
      typename Stock::SharedLoadIterator(buffers[step % kBuffers].reference(), thread).load(sums);
      Sum values[Functor::kOutputs][kRuns * kWidth];
#pragma unroll
      for (int i = 0; i < kRuns * kWidth; ++i) values[0][i] = sums[i];
      Functor::apply(args_, values, [&](auto i, Sum* run) { load<i>(step, pixels, run); });
      for_each<Functor::kOutputs>([&](auto i) { store<i>(step, values[i], start); });
    }
  }
};

#endif

}  // namespace cutlass_conv
