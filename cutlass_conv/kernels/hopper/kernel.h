// A persistent kernel round the `wgmma` mainloop of a CUTLASS 3.x convolution. The stock kernel has
// one consumer warpgroup and one tile for each block. Here a producer feeds two consumers, which
// either share each tile (cooperative) or take turns, one writing while the other multiplies.
// Only the mainloop's arithmetic is used, which is the same in 2D and 3D: the loads are ours.
#pragma once

// CUTLASS's builder uses these without including them.
#include "cute/tensor.hpp"
#include "cutlass/kernel_hardware_info.h"

#include "cutlass/arch/reg_reconfig.h"
#include "cutlass/conv/collective/collective_builder.hpp"
#include "common/entry.h"
#include "hopper/bias.h"
#include "hopper/loaders.h"
#include "hopper/epilogue.h"
#include "hopper/mainloop.h"
#include "hopper/split_k.h"
#include "hopper/wgrad_epilogue.h"

namespace cutlass_conv::hopper {

// The builder refuses the cooperative schedule, though its mainloop takes any number of warpgroups.
template <class Stock, int kGroups>
struct SpreadOver;

template <class Policy, class Shape, class A, class B, class Mma, class TraitsA, class TraitsB,
          int kGroups>
struct SpreadOver<
    cutlass::conv::collective::CollectiveConv<Policy, Shape, A, B, Mma, TraitsA, TraitsB>,
    kGroups> {
  using Groups = cute::Layout<cute::Shape<cute::Int<kGroups>, cute::_1, cute::_1>>;
  using Spread = decltype(cute::make_tiled_mma(typename Mma::Atom{}, Groups{}));
  using Type =
      cutlass::conv::collective::CollectiveConv<Policy, Shape, A, B, Spread, TraitsA, TraitsB>;
};

template <class Loads, class Stores>
struct PersistentParams {
  Loads loads;
  Stores stores;
  alignas(TensorMap) Schedule schedule;
};

// What the consumers of a floating-point kernel run. The int8 and fp8 kernels bring their own.
struct FloatConsumers {
  template <class Collective, int kGroupsPerTile, bool kMayBePlanar>
  using Loop = Mainloop<Collective, kGroupsPerTile, kMayBePlanar>;
  template <class Functor, int kRank, int kRows, int kRowStep, int kColumns, int kSlots>
  using Epilogue = PixelEpilogue<Functor, PixelsInOrder<kRank>, kRows, kRowStep, kColumns, kSlots>;
};

template <class Stock, class Functor, int kRank, bool kIsCooperative, int kSlots, int kSharedBytes,
          class Consumers = FloatConsumers>
struct Persistent : SetsUpEarly {
  static constexpr int kGroupsPerTile = kIsCooperative ? kConsumers : 1;
  using Collective = typename SpreadOver<Stock, kGroupsPerTile>::Type;
  using Element = typename Collective::ElementA;
  using Pipeline = typename Collective::MainloopPipeline;
  using State = typename Collective::PipelineState;
  using OrderBarrier = cutlass::OrderedSequenceBarrier<1, kConsumers>;
  using Operator = cutlass::conv::Operator;

  static constexpr Operator kPass = Collective::DispatchPolicy::ConvOp;
  static constexpr bool kIsWgrad = kPass == Operator::kWgrad;
  // As `HopperSpec` has it.
  static constexpr bool kMayBePlanar =
      kRank == 2 && sizeof(Element) == 2 && (Functor::kIsGeneral || kIsWgrad);
  static constexpr bool kMaySplit = !kIsCooperative || kIsWgrad;
  // The type of wgrad's operands, as CUDA's headers name it.
  using Half = cute::conditional_t<std::is_same_v<Element, cutlass::half_t>, __half, __nv_bfloat16>;
  using Loop = typename Consumers::template Loop<Collective, kGroupsPerTile, kMayBePlanar>;
  static constexpr int kRows = Loop::kRows, kColumns = Loop::kColumns;
  // Warpgroups that share a tile take its subtiles of rows alternately.
  static constexpr int kGroupRows = kRows / kGroupsPerTile,
                       kRowStep = kSubtileRows * kGroupsPerTile;
  // Between them, the three warpgroups keep the 168 registers a thread that the block starts with.
  static constexpr int kConsumerRegisters = kIsWgrad ? 216 : 224;
  static constexpr int kProducerRegisters = 3 * 168 - kConsumers * kConsumerRegisters;
  static_assert(Collective::TmaTransactionBytes == (kRows + kColumns) * kRowBytes);

  template <class ForWgrad, class ForOthers>
  using ByPass = cute::conditional_t<kIsWgrad, ForWgrad, ForOthers>;
  using Loader =
      ByPass<WgradLoader<kRank, kRows, kColumns, kMayBePlanar>,
             PixelLoader<Element, kRank, kRows, kColumns, kPass == Operator::kDgrad, kMayBePlanar>>;
  using Epilogue = ByPass<WgradEpilogue<Half, kGroupRows, kRowStep, kColumns>,
                          typename Consumers::template Epilogue<Functor, kRank, kGroupRows,
                                                                kRowStep, kColumns, kSlots>>;
  using Params = PersistentParams<typename Loader::Params, typename Epilogue::Params>;

  // Subtiles come first, since a swizzle counts from a multiple of 1024 bytes.
  struct Storage {
    typename Collective::TensorStorage stages;
    typename Epilogue::Storage epilogue;
    typename Pipeline::SharedStorage pipeline;
    typename OrderBarrier::SharedStorage order;
  };
  static_assert(sizeof(Storage) <= kSharedBytes);

  static CUTLASS_CONV_DEVICE bool splits_sum(const Schedule& schedule) {
    return kMaySplit && schedule.splits_sum;
  }

  static CUTLASS_CONV_DEVICE Tile tile_at(const Schedule& schedule, int work_tile) {
    const int column = schedule.columns.divmod(work_tile), row = schedule.rows.divmod(work_tile);
    const int width = column + 1 < int(schedule.columns.value) ? kColumns : schedule.last_width;
    const int rank = cute::block_rank_in_cluster();
    if (splits_sum(schedule)) return {row * kRows, column * kColumns, rank, width};
    return {(row * int(schedule.cluster_size.value) + rank) * kRows, column * kColumns, work_tile,
            width};
  }

  static CUTLASS_CONV_DEVICE void produce(const Params& p, Storage& shared, Pipeline pipeline) {
    const Schedule& schedule = p.schedule;
    const int rank = cute::block_rank_in_cluster();
    const bool is_paired = schedule.cluster_size.value > 1 && !splits_sum(schedule);
    State state = cutlass::make_producer_start_state<Pipeline>();
    for (int work_tile = schedule.cluster_size.quotient(blockIdx.x);
         work_tile < int(schedule.work_tiles); work_tile += int(schedule.clusters)) {
      const Tile tile = tile_at(schedule, work_tile);
      const int bytes =
          kRows * kRowBytes + (tile.width + kSubtileRows - 1) / kSubtileRows * kSubtileBytes;
      // The pipeline's `producer_acquire`, with this tile's own count of bytes.
      Loader::load(p.loads, tile, schedule, [&] {
        const int index = state.index();
        shared.pipeline.empty_barrier_[index].wait(state.phase());
        shared.pipeline.full_barrier_[index].arrive_and_expect_tx(bytes);
        const Stage stage{Loop::stage_a(shared.stages, index),
                          Loop::stage_b(shared.stages, index),
                          pipeline.producer_get_barrier(state),
                          is_paired,
                          rank,
                          tile.width};
        ++state;
        return stage;
      });
    }
    // The block must not end while another one of its cluster can still signal it.
    pipeline.producer_tail(state);
  }

  static CUTLASS_CONV_DEVICE void sum_bias(const Params& p, Storage& shared) {
    const Schedule& schedule = p.schedule;
    const bool is_b = p.stores.bias.is_along_columns;
    const int all = p.stores.bias.count;
    const int lane = threadIdx.x % 32;
    State state;
    for (int work_tile = schedule.cluster_size.quotient(blockIdx.x);
         work_tile < int(schedule.work_tiles); work_tile += int(schedule.clusters)) {
      const Tile tile = tile_at(schedule, work_tile);
      const int first = is_b ? tile.column : tile.row;
      const int channels = min(all - first, is_b ? kColumns : kRows), tiles = p.stores.bias.tiles;
      const int place = is_b ? tile.row / kRows : tile.column / kColumns;
      float* to = p.stores.bias.data + (tile.partition * tiles + place) * all + first;
      BiasSums<Half, std::max(kRows, kColumns) / kSubtileRows> sums;
#pragma unroll 1
      for (int i = 0, turn = place; i < int(schedule.iterations); ++i, ++state) {
        const int index = state.index();
        const char* stage =
            is_b ? Loop::stage_b(shared.stages, index) : Loop::stage_a(shared.stages, index);
        shared.pipeline.full_barrier_[index].wait(state.phase());
        if (i == turn && kMayBePlanar && schedule.is_planar) {
          sums.template add<true>(stage, channels);
        } else if (i == turn) {
          sums.template add<false>(stage, channels);
        }
        turn += i == turn ? tiles : 0;
        __syncwarp();
        shared.pipeline.empty_barrier_[index].arrive(lane, lane < int(schedule.cluster_size.value));
      }
      sums.write(to, channels);
    }
  }

  static CUTLASS_CONV_DEVICE void consume(const Params& p, Storage& shared, Pipeline pipeline,
                                          OrderBarrier& order, int group) {
    const Schedule& schedule = p.schedule;
    const int iterations = schedule.iterations, clusters = schedule.clusters;
    constexpr int kTilesAtOnce = kConsumers / kGroupsPerTile;
    const int place = kIsCooperative ? 0 : group, half = kIsCooperative ? group : 0;
    const int thread = threadIdx.x % kGroupThreads;
    Loop mainloop{schedule, pipeline, shared.stages, half};
    Epilogue epilogue(p.stores, shared.epilogue, group, thread);
    State state;
    state.advance(place * iterations);

    for (int work_tile = schedule.cluster_size.quotient(blockIdx.x) + place * clusters;
         work_tile < int(schedule.work_tiles); work_tile += kTilesAtOnce * clusters) {
      Tile tile = tile_at(schedule, work_tile);
      tile.row += half * kSubtileRows;
      const bool writes = !splits_sum(schedule) || tile.partition == 0;
      if (writes) epilogue.begin(p.loads, tile);

      auto sums = cute::partition_fragment_C(typename Collective::TiledMma{},
                                             cute::Shape<cute::Int<kRows>, cute::Int<kColumns>>{});
      if constexpr (!kIsCooperative) order.wait();
      mainloop.run(state, tile, sums, [&] {
        if constexpr (!kIsCooperative) order.arrive();
      });
      state.advance(kTilesAtOnce * iterations);

      if constexpr (kMaySplit) {
        constexpr int kCount = kGroupRows * kColumns / kGroupThreads;
        const int blocks = schedule.cluster_size.value;
        float* room = reinterpret_cast<float*>(&shared.stages) + half * kGroupRows * kColumns;
        if constexpr (!kIsWgrad) {
          static_assert(kRows * kColumns * sizeof(float) <= sizeof(shared.stages));
          if (splits_sum(schedule)) gather_sums<kCount>(&sums(0), room, blocks, thread);
        } else if (splits_sum(schedule)) {
          return scatter_sums<kCount>(&sums(0), room, blocks, thread, [&](int run, auto totals) {
            epilogue.write_run(p.loads, tile, run, totals);
          });
        }
      }
      if (writes) epilogue.write(p.loads, tile, sums);
    }
    epilogue.finish();
  }

  static CUTLASS_CONV_DEVICE void run(const Params& p) {
    Storage& shared = *dynamic_shared<Storage>();
    const int warp = cutlass::canonical_warp_idx_sync(), group = warp / 4 - 1;
    const bool is_producer = group < 0;
    if (threadIdx.x == 0) {
      prefetch(p.loads.a);
      prefetch(p.loads.b);
      Epilogue::initialize(p.stores, shared.epilogue);
    }

    typename Pipeline::Params roles;
    roles.role =
        is_producer ? Pipeline::ThreadCategory::Producer : Pipeline::ThreadCategory::Consumer;
    roles.num_consumers = kGroupsPerTile * kGroupThreads;
    bool sums_bias = false;
    if constexpr (kIsWgrad) sums_bias = p.stores.bias.data;
    // That warp signals each block once. In a cluster the pipeline counts warpgroups, not threads.
    if (sums_bias) roles.num_consumers += p.schedule.cluster_size.value > 1 ? kGroupThreads : 1;
    Pipeline pipeline(shared.pipeline, roles,
                      cute::make_shape(int(p.schedule.cluster_size.value), cute::_1{}, cute::_1{}));
    OrderBarrier order(shared.order, {uint32_t(group), kGroupThreads});
    cute::cluster_sync();
    await_earlier_launches();

    if (is_producer) {
      cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      if (warp == 0 && cute::elect_one_sync()) produce(p, shared, pipeline);
      if constexpr (kIsWgrad) {
        if (warp == 1 && sums_bias) sum_bias(p, shared);
      }
    } else {
      cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(p, shared, pipeline, order, group);
    }
    // A cluster that splits a sum has just one tile, which only the first consumer may have.
    if (splits_sum(p.schedule) && (is_producer || group >= kGroupsPerTile)) await_sums<kIsWgrad>();
  }
};

}  // namespace cutlass_conv::hopper
