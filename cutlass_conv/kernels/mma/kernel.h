// Runs the iterators and mainloop of a CUTLASS 2.x convolution. The stock entry point handles no
// groups in the backward passes and writes packed outputs only; this one gives each block a tile
// of one group, and hands the sums to `TileEpilogue`.
#pragma once

#include "mma/host_stubs.h"

#include <cstring>
#include <new>

#include "cutlass/conv/kernel/default_conv2d_dgrad.h"
#include "cutlass/conv/kernel/default_conv2d_fprop.h"
#include "cutlass/conv/kernel/default_conv2d_wgrad.h"
#include "mma/bias.h"
#include "mma/diagonal_tile.h"
#include "common/entry.h"
#include "mma/planar_epilogue.h"

namespace cutlass_conv {

template <class Epilogue>
struct GemmArguments {
  Tensor a, b;               // of the first group
  int64_t a_group, b_group;  // elements from one group to the next
  int64_t n, c, k;           // of one group
  Axis frames, rows, columns;
  Diagonal diagonal;
  // The block index, fastest digit first; the rest is the tile's row. Neighbouring blocks then read
  // the same pixels. A partition is one of wgrad's split-K, or a phase of a strided dgrad.
  Divisor tiles_n, groups, partitions;
  int64_t iterations;  // of the mainloop, for each tap in a strided dgrad
  GemmOutput output;
  LineSums bias;  // in wgrad
  Epilogue epilogue;
};

template <class Stock, class Functor>
struct ImplicitGemm {
  using Arguments = GemmArguments<typename Functor::Arguments>;
  using Mma = typename Stock::Mma;
  using IteratorA = typename Mma::IteratorA;
  using IteratorB = typename Mma::IteratorB;
  using Element = typename Stock::ElementA;
  using Tile = typename Mma::Shape;
  using SharedStorage = typename Stock::SharedStorage;
  using Operator = cutlass::conv::Operator;
  using Problem = typename IteratorA::ConvProblemSize;

  static constexpr int kThreads = Stock::kThreadCount, kRank = IteratorA::kConvDim;
  static constexpr bool kIsWgrad = Stock::kConvolutionalOperator == Operator::kWgrad;
  static constexpr bool kIsStridedDgrad =
      kRank == 2 && Stock::kConvolutionalOperator == Operator::kDgrad &&
      Stock::kStrideSupport == cutlass::conv::StrideSupport::kStrided;
  static constexpr bool kUsesTensorCores =
      std::is_same_v<typename Stock::OperatorClass, cutlass::arch::OpClassTensorOp>;
  // As `ImplicitGemmSpec` has it.
  static constexpr bool kWritesPlanar = Functor::kIsGeneral && !kIsStridedDgrad && kUsesTensorCores;

  struct Params {
    Arguments args;
    Problem problem;
    typename IteratorA::Params iterator_a;
    typename IteratorB::Params iterator_b;
    cutlass::FastDivmod stride_h, stride_w;
  };

  static Problem problem_of(const Arguments& args) {
    const Axis &d = args.frames, &h = args.rows, &w = args.columns;
    constexpr auto kMode = cutlass::conv::Mode::kCrossCorrelation;
    const int partitions = kIsWgrad ? args.partitions.value : 1;
    if constexpr (kRank == 3) {
      return Problem(args.n, d.size, h.size, w.size, args.c, args.k, d.taps, h.taps, w.taps, d.out,
                     h.out, w.out, d.pad, h.pad, w.pad, d.stride, h.stride, w.stride, d.dilation,
                     h.dilation, w.dilation, kMode, partitions);
    } else {
      return Problem(args.n, h.size, w.size, args.c, args.k, h.taps, w.taps, h.out, w.out, h.pad,
                     w.pad, h.stride, w.stride, h.dilation, w.dilation, kMode, partitions);
    }
  }

  template <class Iterator>
  static auto layout_of(const Tensor& t) {
    if constexpr (Iterator::kConvDim == 3) {
      return cutlass::layout::TensorNDHWC(t.w, t.h, t.d, t.n);
    } else {
      return cutlass::layout::TensorNHWC(t.w, t.h, t.n);
    }
  }

  // Returns a cutlass::Status.
  static int make_params(const Arguments& args, void* out) {
    Problem problem = problem_of(args);
    for (auto status : {IteratorA::can_implement(problem), IteratorB::can_implement(problem)}) {
      if (status != cutlass::Status::kSuccess) return int(status);
    }
    const auto iterator_a = IteratorA::getParams(problem, layout_of<IteratorA>(args.a));
    // A 3D stem's filter has a 2D iterator, to which T and R are one axis.
    if constexpr (IteratorB::kConvDim < kRank) problem.R *= problem.T;
    new (out) Params{args,
                     problem,
                     iterator_a,
                     typename IteratorB::Params(problem, layout_of<IteratorB>(args.b)),
                     cutlass::FastDivmod(args.rows.stride),
                     cutlass::FastDivmod(args.columns.stride)};
    return 0;
  }

#ifdef __CUDACC__
  struct Block {
    int row, column, group, partition;
    int r, s;  // the first tap of a strided dgrad's phase
    Phase phase;
  };

  // Called again after the mainloop, which has no registers to spare for keeping the answer. The
  // volatile read stops the compiler from keeping it anyway.
  static CUTLASS_DEVICE Block locate(const Params& params) {
    const Arguments& args = params.args;
    int index;
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
    Block block{};
    block.column = args.tiles_n.divmod(index) * Tile::kN;
    block.group = args.groups.divmod(index);
    block.partition = args.partitions.divmod(index);
    block.row = index * Tile::kM;
    if constexpr (kIsStridedDgrad) {
      // A phase is the input pixels that one first tap, and every stride-th after it, can reach.
      const auto& problem = params.problem;
      Phase& phase = block.phase;
      params.stride_w(block.r, block.s, block.partition);
      cutlass::conv::strided_dgrad_starting_coords(problem, params.stride_h, params.stride_w,
                                                   block.r, block.s, phase.h, phase.w);
      phase.step_h = problem.stride_h;
      phase.step_w = problem.stride_w;
      phase.is_short_h = phase.h + (args.output.rows[0].value - 1) * phase.step_h >= problem.H;
      phase.is_short_w = phase.w + (args.output.columns[0].value - 1) * phase.step_w >= problem.W;
    }
    return block;
  }

  // Of the warps that have the same lines of dY, the first few share the summing of them.
  template <bool kIsOfB>
  struct Bias {
    using Loop = typename WithLineSums<Mma, kIsOfB>::Type;
    using Product = typename Loop::Operator;
    using Warps = typename Mma::WarpCount;
    static constexpr int kAlike = kIsOfB ? Warps::kM : Warps::kN;  // in one block

    static CUTLASS_DEVICE int first_line(Block block) { return kIsOfB ? block.column : block.row; }

    static CUTLASS_DEVICE int first_warp(Block block) {
      return (kIsOfB ? block.row / Tile::kM : block.column / Tile::kN) * kAlike;
    }

    static CUTLASS_DEVICE bool has_share(const Params& params) {
      const LineSums& bias = params.args.bias;
      const Block block = locate(params);
      return bias.data && bias.is_of_b == kIsOfB && first_warp(block) < Product::kParts &&
             first_line(block) < int(bias.count);
    }

    // A mainloop of its own, so that a block with no share runs CUTLASS's as it is.
    static CUTLASS_DEVICE void multiply_and_sum(const Params& params, IteratorA a, IteratorB b,
                                                typename Mma::FragmentC& sums, int warp) {
      const Arguments& args = params.args;
      const int down = warp % Warps::kM, across = warp / Warps::kM;
      const int tiles = kIsOfB ? (int(args.k) + Tile::kM - 1) / Tile::kM : int(args.tiles_n.value);
      auto both =
          Product::start(first_warp(locate(params)) + (kIsOfB ? down : across), tiles * kAlike);
      Loop loop(*dynamic_shared<typename Loop::SharedStorage>(), threadIdx.x, warp,
                threadIdx.x % 32);
      loop(args.iterations, both, a, b, both);
#pragma unroll
      for (int i = 0; i < Product::kFirst; ++i) sums[i] = both[i];

      const Block block = locate(params);
      const int line = first_line(block) + (kIsOfB ? across : down) * Product::kLines;
      const int group = block.partition * int(args.groups.value) + block.group;
      auto* to = static_cast<typename Product::ElementC*>(args.bias.data) + group * args.bias.count;
      Product::write(both, to + line, int(args.bias.count) - line);
    }
  };

  static CUTLASS_DEVICE void run(const Params& params) {
    const Arguments& args = params.args;
    const auto& problem = params.problem;
    SharedStorage& shared = *dynamic_shared<SharedStorage>();
    const int thread = threadIdx.x, warp = cutlass::canonical_warp_idx_sync(), lane = thread % 32;

    typename Mma::FragmentC sums;
    sums.clear();
    auto multiply = [&](int iterations, IteratorA iterator_a, IteratorB iterator_b) {
      if constexpr (kIsWgrad) {
        if (Bias<false>::has_share(params)) {
          return Bias<false>::multiply_and_sum(params, iterator_a, iterator_b, sums, warp);
        }
        if (Bias<true>::has_share(params)) {
          return Bias<true>::multiply_and_sum(params, iterator_a, iterator_b, sums, warp);
        }
      }
      Mma mma(shared.main_loop, thread, warp, lane);
      mma(iterations, sums, iterator_a, iterator_b, sums);
    };

    Block block = locate(params);
    const Element* a = static_cast<const Element*>(args.a.data) + block.group * args.a_group;
    const Element* b = static_cast<const Element*>(args.b.data) + block.group * args.b_group;
    if constexpr (kIsStridedDgrad) {
      if (block.phase.h >= problem.H || block.phase.w >= problem.W) return;
      const int r = block.r, s = block.s;
      if (r < problem.R && s < problem.S) {
        multiply(int(args.iterations) * problem.num_gemm_k_filter_positions(r, s),
                 IteratorA(params.iterator_a, problem, a, thread, params.stride_h, params.stride_w,
                           r, s, {block.row, 0}),
                 IteratorB(params.iterator_b, problem, b, thread, r, s, {0, block.column}));
      }
    } else {
      const int depth = kIsWgrad ? block.partition * Tile::kK : 0;
      multiply(args.iterations,
               IteratorA(params.iterator_a, problem, a, thread, {block.row, depth}),
               IteratorB(params.iterator_b, problem, b, thread, {depth, block.column}));
    }

    block = locate(params);
    write(args, sums, block, thread, warp);
    if constexpr (Functor::kMeasures) {
      measure_written<Functor, Tile, kRank, kThreads / 32>(args.output, args.epilogue, block, warp);
    }
  }

  static CUTLASS_DEVICE void write(const Arguments& args, typename Mma::FragmentC& sums,
                                   const Block& block, int thread, int warp) {
    if constexpr (!kIsWgrad) {
      if (args.diagonal.width && block_has_nan(sums)) {
        constexpr bool kIsDgrad = Stock::kConvolutionalOperator == Operator::kDgrad;
        return write_diagonal_tile<Element, Functor, Tile, kRank, kIsDgrad>(args, block);
      }
    }
    if constexpr (kWritesPlanar) {
      if (args.output.channel_stride != 1) {
        return write_planar_tile<Mma, Functor, kRank>(args.output, args.epilogue, sums, block, warp,
                                                      thread % 32);
      }
    }
    TileEpilogue<typename Stock::Epilogue, Functor, kRank, sizeof(SharedStorage), kIsWgrad>
        epilogue(args.output, args.epilogue);
    epilogue.write(sums, block, kIsWgrad ? block.partition : 0, thread, warp);
  }
#endif
};

}  // namespace cutlass_conv
