// The epilogue of Hopper's fprop and dgrad. Each warpgroup writes its own sums, with no help from
// the other. Of every 8 columns and 64 rows, `wgmma` leaves thread t four sums: columns 2 * (t % 4)
// and the next, of row t / 32 * 16 + t % 32 / 4 and then of the row 8 below it.
#pragma once

#include <algorithm>

#include "cute/arch/copy_sm75.hpp"
#include "cute/arch/copy_sm90.hpp"
#include "cutlass/arch/barrier.h"
#include "common/epilogue.h"
#include "common/predicated.h"
#include "hopper/pixels.h"

namespace cutlass_conv::hopper {

template <class Pixels, class Epilogue>
struct PixelStores {
  TensorMap outputs[2];
  TensorMap wholes[3];  // the functor's first two whole operands, and then a norm's input
  Pixels pixels;
  int64_t channels;  // less any padding
  // If it has data, threads write this in place of TMA. It is for NCHW, at any alignment.
  Tensor planar;
  int64_t channel_stride;
  Epilogue epilogue;
};

// Results leave through `kSlots` buffers of one subtile for each output, from
// which TMA stores them at any pixel strides and clips them. Two whole operands arrive in the
// buffers that results will leave by, and a norm's input in one of its own. A step is the subtiles
// between two barriers: all of a tile's if they have room, and else half as many as there are
// slots, so that one step's stores overlap the next.
//
// A warpgroup has `kRows` rows, in subtiles that start `kRowStep` rows apart.
template <class Functor, class Pixels, int kRows, int kRowStep, int kColumns, int kSlots,
          int kGroups = kConsumers>
class PixelEpilogue {
  using Element = typename Functor::Element;
  static constexpr int kWidth = kRowBytes / sizeof(Element), kOutputs = Functor::kOutputs;
  static constexpr int kDown = kRows / kSubtileRows, kSubtiles = kDown * kColumns / kWidth;
  static constexpr int kValues = kSubtileRows * kWidth / kGroupThreads;
  static constexpr int kPerStep = kSlots == kSubtiles    ? kSlots
                                  : kSlots % (2 * kDown) ? 1
                                                         : kSlots / 2;
  static constexpr int kSteps = kSubtiles / kPerStep, kInFlight = kSlots / kPerStep;
  static constexpr int kStepColumns = (kPerStep + kDown - 1) / kDown * kWidth;
  static constexpr int kVectors = Functor::count(Access::kPerChannel);
  static constexpr int kHeld = (kColumns + kGroupThreads - 1) / kGroupThreads;
  // Many operands leave registers for only a few values at a time.
  static constexpr int kRun = Functor::kOperands <= 3 ? kValues : 8;
  static_assert(kSubtiles % kSlots == 0, "every tile starts at the first slot");

  // How many of the first operands are whole, and not a norm's input.
  static constexpr int wholes(int among) {
    return Functor::count(Access::kWhole, among) -
           (Functor::kIsGradient && Functor::kNormInput < among);
  }
  // As `buffers_of` in `spec.py` has them.
  static constexpr int kWholes = std::min(2, wholes(Functor::kOperands));
  static constexpr int kBuffers = std::max(kOutputs, kWholes) + Functor::kIsGradient;
  // Where an operand arrives, or -1 if threads have to load it.
  template <int kIndex>
  static constexpr int kBufferOf =
      kIndex == Functor::kNormInput ? kBuffers - 1
      : Functor::template kAccess<kIndex> == Access::kWhole && wholes(kIndex) < kWholes
          ? wholes(kIndex)
          : -1;

 public:
  using Params = PixelStores<Pixels, typename Functor::Arguments>;

  struct Storage {
    alignas(16) char buffers[kGroups][kSlots][kBuffers][kSubtileBytes];
    float vectors[kGroups][kVectors ? kVectors : 1][kStepColumns];  // of the step in hand
    cutlass::arch::ClusterTransactionBarrier arrived[kGroups][kInFlight];
  };

  static CUTLASS_CONV_DEVICE void initialize(const Params& p, Storage& shared) {
    if (!p.planar.data) prefetch(p.outputs[0]);
#pragma unroll
    for (int i = 0; i < kGroups * kInFlight; ++i) {
      shared.arrived[i / kInFlight][i % kInFlight].init(1);
    }
  }

  CUTLASS_CONV_DEVICE PixelEpilogue(const Params& p, Storage& shared, int group, int thread)
      : p_(p), shared_(shared), group_(group), thread_(thread) {}

  // Asks for what the epilogue will read, so that the mainloop hides the latency.
  template <class Loads>
  CUTLASS_CONV_DEVICE void begin(const Loads&, Tile tile) {
    if (has_wholes() && thread_ == 0) {
      cute::tma_store_wait<0>();
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) fetch_wholes(tile, step);
    }
    int channels[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      channels[i] = min(tile.column + i * kGroupThreads + thread_, int(p_.channels) - 1);
    }
    for_each<Functor::kOperands>([&](auto i) {
      if constexpr (Functor::template kAccess<i> == Access::kPerChannel) {
        constexpr int kVector = Functor::count(Access::kPerChannel, i);
        Functor::template per_channel<i>(p_.epilogue, channels, held_[kVector]);
      }
    });
  }

  template <class Loads, class Sums>
  CUTLASS_CONV_DEVICE void write(const Loads&, Tile tile, const Sums& sums) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      share_vectors(step);
      // Operands were fetched only once their buffers were free.
      if (!has_wholes() && thread_ == 0) cute::tma_store_wait<kInFlight - 1>();
      synchronize();
      if (has_wholes()) {
        shared_.arrived[group_][step % kInFlight].wait((phase_ + step / kInFlight) % 2);
      }
#pragma unroll
      for (int i = 0; i < kPerStep * kValues; i += kRun) {
        const int subtile = step * kPerStep + i / kValues;
        if (exists(tile, subtile)) finish_run(tile, sums, subtile, i % kValues);
      }
      cute::tma_store_fence();
      synchronize();

      if (Functor::kIsGeneral && p_.planar.data) {
#pragma unroll 1
        for (int i = step * kPerStep; i < (step + 1) * kPerStep; ++i) write_planes(tile, i);
        if (has_wholes()) synchronize();  // the next ones may then land
      } else if (thread_ == 0) {
#pragma unroll
        for (int i = step * kPerStep * kOutputs; i < (step + 1) * kPerStep * kOutputs; ++i) {
          const int subtile = i / kOutputs, output = i % kOutputs;
          if (!exists(tile, subtile)) continue;
          Pixels::store(p_.outputs[output], buffer(subtile, output), tile.column + column(subtile),
                        pixel(tile, subtile));
        }
        cute::tma_store_arrive();
      }
      if constexpr (Functor::kMeasures) {
#pragma unroll 1
        for (int i = step * kPerStep; i < (step + 1) * kPerStep; ++i) measure(tile, i);
        if (has_wholes()) {  // the next ones may then land
          cute::tma_store_fence();
          synchronize();
        }
      }
      if (has_wholes() && step + kInFlight < kSteps && thread_ == 0) {
        cute::tma_store_wait<0>();
        fetch_wholes(tile, step + kInFlight);
      }
    }
    phase_ ^= kSteps / kInFlight % 2;
  }

  // Shared memory has to outlive the stores that read it.
  CUTLASS_CONV_DEVICE void finish() {
    if (thread_ == 0) cute::tma_store_wait<0>();
  }

 private:
  const Params& p_;
  Storage& shared_;
  const int group_, thread_;
  uint32_t phase_ = 0;  // of the operands' barriers, at the start of a tile
  // Each per-channel operand, at column `thread_` of the tile and every 128th after it.
  float held_[kVectors ? kVectors : 1][kHeld];

  CUTLASS_CONV_DEVICE bool has_wholes() const {
    if constexpr (Functor::kIsGeneral) return Functor::is_given(p_.epilogue.operands[2]);
    return kWholes || Functor::kIsGradient;
  }
  CUTLASS_CONV_DEVICE void synchronize() const {
    cutlass::arch::NamedBarrier::sync(kGroupThreads, uint32_t(group_));
  }
  // Subtiles are numbered down the rows first.
  static CUTLASS_CONV_DEVICE int column(int subtile) { return subtile / kDown * kWidth; }
  CUTLASS_CONV_DEVICE Pixel pixel(Tile tile, int subtile, int row = 0) const {
    return p_.pixels.at(tile.row + subtile % kDown * kRowStep, row);
  }
  static CUTLASS_CONV_DEVICE bool exists(Tile tile, int subtile) {
    return column(subtile) == 0 || column(subtile) < tile.width;
  }
  CUTLASS_CONV_DEVICE char* buffer(int subtile, int output = 0) const {
    return shared_.buffers[group_][subtile % kSlots][output];
  }

  CUTLASS_CONV_DEVICE void fetch_wholes(Tile tile, int step) {
    auto& arrived = shared_.arrived[group_][step % kInFlight];
    arrived.arrive_and_expect_tx(kPerStep * (kWholes + Functor::kIsGradient) * kSubtileBytes);
#pragma unroll
    for (int subtile = step * kPerStep; subtile < (step + 1) * kPerStep; ++subtile) {
      auto fetch = [&](int whole, int into) {
        const Landing to{buffer(subtile, into), reinterpret_cast<uint64_t*>(&arrived)};
        Pixels::load(p_.wholes[whole], to, tile.column + column(subtile), pixel(tile, subtile));
      };
#pragma unroll
      for (int i = 0; i < kWholes; ++i) fetch(i, i);
      if constexpr (Functor::kIsGradient) fetch(2, kBuffers - 1);
    }
  }

  // A thread takes half the channels of one pixel, so a warp stores 32 pixels of a channel at once.
  CUTLASS_CONV_DEVICE void write_planes(Tile tile, int subtile) const {
    constexpr int kCount = 16 / sizeof(Element);
    using Bits = std::conditional_t<sizeof(Element) == 2, uint16_t, uint32_t>;
    const int row = thread_ % kSubtileRows, first = thread_ / kSubtileRows * kWidth / 2;
    const Pixel at = pixel(tile, subtile, row);
    const int channel = tile.column + column(subtile) + first;
    const int count = p_.pixels.holds(at) ? int(p_.channels) - channel : 0;
    if (count <= 0) return;
    Bits* to =
        static_cast<Bits*>(p_.planar.data) + at.offset(p_.planar) + channel * p_.channel_stride;
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += kCount) {
      const auto run =
          swizzled<Vector<uint32_t, 4>>(buffer(subtile), row, (first + i) * sizeof(Bits));
#pragma unroll
      for (int e = 0; e < kCount; ++e, to += p_.channel_stride) {
        store_if(i + e < count, to, Bits(run.at[e * 4 / kCount] >> e % (kCount / 4) * 16));
      }
    }
  }

  // A warp takes 32 bytes of each row. With the swizzle, every second row is in other banks.
  CUTLASS_CONV_DEVICE void measure(Tile tile, int subtile) const {
    constexpr int kCount = 4 / sizeof(Element);
    if (!exists(tile, subtile)) return;
    const int word = thread_ / 32 * 8 + thread_ % 8;
    const TileRows rows{tile.row + subtile % kDown * kRowStep, pixel(tile, subtile).n,
                        p_.pixels.per_image(), int(p_.pixels.images)};
    const int channel = tile.column + column(subtile) + word * kCount;
    auto load = [&](int from, int row, float* values) {
      const auto run = swizzled<Packed<Element, kCount>>(buffer(subtile, from), row, word * 4);
      widen_run<Element, kCount>(run, values);
    };
    measure_tile<kSubtileRows, 8, kCount, 2, Functor::kIsGradient>(
        p_.epilogue.moments, rows, channel, int(p_.channels),
        [&](int row, float* values) {
          load(0, row, values);
          if constexpr (Functor::kIsGradient) load(kBuffers - 1, row, values + kCount);
        },
        [&](int image, int channel) { return Functor::mean(p_.epilogue, image, channel); });
  }

  // Of each 16 columns, the four that one thread has go side by side, for one 16-byte read.
  CUTLASS_CONV_DEVICE void share_vectors(int step) const {
    const int place = thread_ / 16 * 16 + thread_ % 8 / 2 * 4 + thread_ % 16 / 8 * 2 + thread_ % 2;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int start = i * kGroupThreads - column(step * kPerStep);
      if (start <= -kGroupThreads || start >= kStepColumns) continue;
      if (uint32_t(start + thread_) >= kStepColumns) continue;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) shared_.vectors[group_][v][start + place] = held_[v][i];
    }
  }

  // This thread's values of one subtile, from the `first` on.
  template <class Sums>
  CUTLASS_CONV_DEVICE void finish_run(Tile tile, const Sums& sums, int subtile, int first) const {
    float values[kOutputs][kRun];
    const int start = subtile % kDown * kColumns / 2 + column(subtile) / 2 + first;
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[0][i] = sums(start + i);
    Functor::apply(p_.epilogue, values, [&](auto operand, float* run) {
#pragma unroll
      for (int i = 0; i < kRun; i += 8) load<operand>(tile, subtile, first + i, run + i);
    });
    for_each<kOutputs>([&](auto output) {
#pragma unroll
      for (int i = 0; i < kRun; i += 8) {
        put<output>(values[output] + i, buffer(subtile, output), first + i);
      }
    });
  }

  // An operand at the 8 values from `i` on.
  template <int kIndex>
  CUTLASS_CONV_DEVICE void load(Tile tile, int subtile, int i, float* values) const {
    if constexpr (Functor::template kAccess<kIndex> == Access::kPerChannel) {
      constexpr int kVector = Functor::count(Access::kPerChannel, kIndex);
      const int place = column(subtile) % kStepColumns + i * 2 + thread_ % 4 * 4;
      const auto four =
          reinterpret_cast<Vector<float, 4>&>(shared_.vectors[group_][kVector][place]);
#pragma unroll
      for (int e = 0; e < 8; ++e) values[e] = four.at[e / 4 * 2 + e % 2];
    } else if constexpr (kBufferOf<kIndex> < 0) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const Pixel at = pixel(tile, subtile, own_row(e));
        const int channel = tile.column + column(subtile) + own_column(i + e);
        const bool is_inside = p_.pixels.holds(at) && channel < int(p_.channels);
        values[e] = is_inside ? Functor::template element<kIndex>(p_.epilogue, at, channel) : 0;
      }
    } else if constexpr (sizeof(Element) == 2) {
      Packed<Element, 8> run;
      cute::SM75_U32x4_LDSM_N::copy(matrix_row(buffer(subtile, kBufferOf<kIndex>), i), run.at[0],
                                    run.at[1], run.at[2], run.at[3]);
      widen_run<Element, 8>(run, values);
    } else {
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        widen_run<float, 2>(pair(buffer(subtile, kBufferOf<kIndex>), i + e), values + e);
      }
    }
  }

  template <int kOutput>
  CUTLASS_CONV_DEVICE void put(const float* values, char* buffer, int i) const {
    if constexpr (sizeof(Element) == 2) {
      const auto run = round_run<Functor, kOutput, 8>(values);
      cute::SM90_U32x4_STSM_N::copy(run.at[0], run.at[1], run.at[2], run.at[3],
                                    matrix_row(buffer, i));
    } else {
#pragma unroll
      for (int e = 0; e < 8; e += 2)
        pair(buffer, i + e) = round_run<Functor, kOutput, 2>(values + e);
    }
  }

  // Where this thread's value `i` lies in a subtile.
  CUTLASS_CONV_DEVICE int own_row(int i) const {
    return thread_ / 32 * 16 + thread_ % 32 / 4 + i % 4 / 2 * 8;
  }
  CUTLASS_CONV_DEVICE int own_column(int i) const { return i / 4 * 8 + thread_ % 4 * 2 + i % 2; }

  template <class T>
  static CUTLASS_CONV_DEVICE T& swizzled(char* buffer, int row, int byte) {
    return *reinterpret_cast<T*>(buffer + row * kRowBytes + (byte ^ (row % 8 * 16)));
  }
  // The row that this thread names to `ldmatrix` or `stmatrix`, for the 8 values from `i` on.
  CUTLASS_CONV_DEVICE cute::uint128_t& matrix_row(char* buffer, int i) const {
    return swizzled<cute::uint128_t>(buffer, thread_ / 32 * 16 + thread_ % 16,
                                     i * 4 + thread_ % 32 / 16 * 16);
  }
  // Values `i` and `i + 1` in a subtile of fp32.
  CUTLASS_CONV_DEVICE Vector<float, 2>& pair(char* buffer, int i) const {
    return swizzled<Vector<float, 2>>(buffer, own_row(i), own_column(i) * 4);
  }
};

}  // namespace cutlass_conv::hopper
