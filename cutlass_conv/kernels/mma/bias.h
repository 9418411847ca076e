// The bias gradient, from the mainloop of wgrad. dY is A, with its channels for rows, or in a
// transposed layer B, with its taps and channels for columns. A "line" is such a row or column.
// The warp-level products here go on from their accumulators with the sums of their lines.
#pragma once

#include "common/arguments.h"
#include "cutlass/conv/threadblock/implicit_gemm_multistage.h"
#include "cutlass/conv/threadblock/implicit_gemm_pipelined.h"

namespace cutlass_conv {

// The sums of the first `count` lines, by partition and by group.
struct LineSums {
  void* data;  // null if they are not wanted
  int64_t is_of_b, count;
};

// On tensor cores a part is 16 lines. `kAlike` warps of a block have the same ones, and are
// `kApart` from each other. So of that many parts a warp takes one at most, and has two sums for
// it. Last come the bits that say which parts it takes. 16-bit lines are multiplied with ones. In
// TF32 that would round them, so they are added first, and each lane of four then has a part of the
// sum.
template <class Product, bool kIsOfB, int kAlike, int kApart>
struct SummingFragments : Product {
  using Arch = typename Product::ArchMmaOperator;
  using Products = typename Product::FragmentC;
  static constexpr int kLines = kIsOfB ? Product::Shape::kN : Product::Shape::kM;
  static constexpr int kParts = kLines / 16, kSums = 2 * ((kParts + kAlike - 1) / kAlike);
  static constexpr int kFirst = Products::kElements, kLast = kFirst + kSums;
  static constexpr bool kIsTf32 = sizeof(typename Product::ElementA) == 4;
  // Its mainloop also holds the next tile in registers, and would spill round a branch.
  static constexpr bool kIsTuring = !kIsTf32 && Arch::Shape::kK == 8;
  using FragmentC = cutlass::Array<float, kLast + 1>;

  using ConvertedA = typename Product::TransformedFragmentA;
  struct WithLines : ConvertedA {
    float lines[kSums];
  };
  using TransformedFragmentA = std::conditional_t<kIsTf32, WithLines, ConvertedA>;

  // Which of a fragment's registers is number `i` of those that A would have for a part.
  // A's alternate between two sets of 8 lines, and B has one set after the other.
  static constexpr int kRegisters = sizeof(typename Arch::FragmentA) / 4;
  static constexpr CUTLASS_HOST_DEVICE int place(int part, int i) {
    return part * kRegisters + (kIsOfB ? i % 2 * (kRegisters / 2) + i / 2 : i);
  }

  // Of the parts from `first` on, what `of` gives for the one that this warp may take.
  template <class Function>
  static CUTLASS_DEVICE auto of_own_part(int first, Function of) {
    auto found = of(first);
#pragma unroll
    for (int i = 1; i < kAlike && first + i < kParts; ++i) {
      const auto other = of(first + i);
      found = threadIdx.x / 32 / kApart % kAlike == i ? other : found;
    }
    return found;
  }

  CUTLASS_DEVICE void transform(TransformedFragmentA& to_a,
                                typename Product::TransformedFragmentB& to_b,
                                const typename Product::FragmentA& a,
                                const typename Product::FragmentB& b) const {
    Product::transform(to_a, to_b, a, b);
    if constexpr (kIsTf32) {
      const float* all = kIsOfB ? reinterpret_cast<const float*>(&b) : a.data();
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        to_a.lines[i] = of_own_part(i / 2 * kAlike, [&](int part) {
          return all[place(part, i % 2)] + all[place(part, i % 2 + 2)];
        });
      }
    }
  }

  CUTLASS_DEVICE void operator()(FragmentC& d, const TransformedFragmentA& a,
                                 const typename Product::TransformedFragmentB& b,
                                 const FragmentC& c) const {
    d = c;
    Products& products = reinterpret_cast<Products&>(d);
    Product::operator()(products, a, b, products);
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      float* sums = d.data() + kFirst + i;
      if constexpr (kIsTf32) {
        sums[0] += a.lines[i], sums[1] += a.lines[i + 1];
      } else if (kIsTuring || takes(d, i / 2 * kAlike, kAlike)) {
        const auto* all =
            kIsOfB ? reinterpret_cast<const uint32_t*>(&b) : reinterpret_cast<const uint32_t*>(&a);
        typename Arch::FragmentA lines;
#pragma unroll
        for (int j = 0; j < kRegisters; ++j) {
          reinterpret_cast<uint32_t*>(&lines)[j] =
              of_own_part(i / 2 * kAlike, [&](int part) { return all[place(part, j)]; });
        }
        typename Arch::FragmentB ones;
        typename Arch::FragmentC own;
        ones.fill(typename Arch::ElementB(1)), own.clear();
        this->mma(own, lines, ones, own);
        sums[0] += own[0], sums[1] += own[2];
      }
    }
  }

  // Whether this warp takes one of `count` parts from `first` on.
  static CUTLASS_DEVICE bool takes(const FragmentC& sums, int first, int count = 1) {
    return __float_as_int(sums[kLast]) >> first & ((1 << count) - 1);
  }

  // So many `warps` have the same lines, and this is number `warp` of them.
  static CUTLASS_DEVICE FragmentC start(int warp, int warps) {
    int bits = 0;
#pragma unroll
    for (int part = 0; part < kParts; ++part) bits |= (part % warps == warp) << part;
    FragmentC sums;
    sums.clear();
    sums[kLast] = __int_as_float(bits);
    return sums;
  }

  // `to` is for the warp's first line, and so many `lines` exist from there on.
  static CUTLASS_DEVICE void write(const FragmentC& sums, float* to, int lines) {
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      float total = sums[kFirst + i / 2 / kAlike * 2 + i % 2];
      if constexpr (kIsTf32) {
        total += __shfl_xor_sync(~0u, total, 1);
        total += __shfl_xor_sync(~0u, total, 2);
      }
      const int line = 8 * i + threadIdx.x % 32 / 4;
      if (takes(sums, i / 2) && threadIdx.x % 4 == 0 && line < lines) to[line] = total;
    }
  }
};

// On CUDA cores several lanes hold each line, and would all add it. So each lane reads every 32nd
// line from shared memory once more, where the lines are adjacent for both operands.
template <class Iterator, int kLines, bool kIsOfB>
class ReadingByLane : public Iterator {
  const typename Iterator::Element* own_;
  int pitch_;

 public:
  static constexpr int kEach = (kLines + 31) / 32;
  struct Fragment : Iterator::Fragment {
    typename Iterator::Element lines[kEach];
  };

  CUTLASS_DEVICE ReadingByLane(typename Iterator::TensorRef ref, int lane)
      : Iterator(ref, lane), own_(ref.data() + lane % kLines), pitch_(ref.stride(0)) {}

  CUTLASS_DEVICE void add_tile_offset(const cutlass::MatrixCoord& by) {
    Iterator::add_tile_offset(by);
    own_ += by[kIsOfB] * kLines + by[!kIsOfB] * pitch_;
  }

  CUTLASS_DEVICE void operator++() { Iterator::operator++(), own_ += pitch_; }

  CUTLASS_DEVICE void load(Fragment& fragment) const {
    Iterator::load(fragment);
#pragma unroll
    for (int i = 0; i < kEach; ++i) fragment.lines[i] = own_[32 * i];
  }
};

// It has the members of `SummingFragments`. A partition may have 100,000 terms, so a line has three
// accumulators: the sum of a few steps, their total, and what that has lost to rounding, as in
// Kahan's summation. The last accumulator says whether this warp writes.
template <class Product, bool kIsOfB>
struct SummingByLane : Product {
  using Products = typename Product::FragmentC;
  using Sum = typename Product::ElementC;
  static constexpr int kLines = kIsOfB ? Product::Shape::kN : Product::Shape::kM;
  static constexpr int kParts = 1, kFirst = Products::kElements;
  using Reader = ReadingByLane<
      std::conditional_t<kIsOfB, typename Product::IteratorB, typename Product::IteratorA>, kLines,
      kIsOfB>;
  using IteratorA = std::conditional_t<kIsOfB, typename Product::IteratorA, Reader>;
  using IteratorB = std::conditional_t<kIsOfB, Reader, typename Product::IteratorB>;
  using FragmentA = typename IteratorA::Fragment;
  using FragmentB = typename IteratorB::Fragment;
  static constexpr int kLast = kFirst + 3 * Reader::kEach;
  using FragmentC = cutlass::Array<Sum, kLast + 1>;
  using TransformedFragmentA = FragmentA;
  using TransformedFragmentB = FragmentB;

  int step = 0;  // in an iteration of the mainloop, which is unrolled, so the compiler knows it

  CUTLASS_DEVICE void transform(FragmentA& to_a, FragmentB& to_b, const FragmentA& a,
                                const FragmentB& b) const {
    to_a = a, to_b = b;
  }

  CUTLASS_DEVICE void operator()(FragmentC& d, const FragmentA& a, const FragmentB& b,
                                 const FragmentC& c) {
    d = c;
    Products& products = reinterpret_cast<Products&>(d);
    Product::operator()(products, a, b, products);
    const bool is_first = step == 0, is_last = step == Product::Shape::kK - 1;
    step = is_last ? 0 : step + 1;
#pragma unroll
    for (int i = 0; i < Reader::kEach; ++i) {
      Sum &part = d[kFirst + 3 * i], &total = d[kFirst + 3 * i + 1], &lost = d[kFirst + 3 * i + 2];
      if constexpr (kIsOfB) {
        part = (is_first ? lost : part) + b.lines[i];
      } else {
        part = (is_first ? lost : part) + a.lines[i];
      }
      if (is_last) {
        const Sum next = total + part;
        lost = isfinite(next) ? part - (next - total) : 0, total = next;
      }
    }
  }

  static CUTLASS_DEVICE FragmentC start(int warp, int) {
    FragmentC sums;
    sums.clear();
    sums[kLast] = warp == 0;
    return sums;
  }

  static CUTLASS_DEVICE void write(const FragmentC& sums, Sum* to, int lines) {
#pragma unroll
    for (int i = 0; i < Reader::kEach; ++i) {
      const int line = 32 * i + threadIdx.x % 32;
      if (sums[kLast] && line < min(lines, kLines)) to[line] = sums[kFirst + 3 * i + 1];
    }
  }
};

template <class Shape, class Policy, bool kIsOfB>
struct LineSumsPolicy : Policy {
  using Product = typename Policy::Operator;
  static constexpr int kAlike =
      kIsOfB ? Shape::kM / Product::Shape::kM : Shape::kN / Product::Shape::kN;
  using Operator = std::conditional_t<
      std::is_same_v<typename Product::OperatorClass, cutlass::arch::OpClassSimt>,
      SummingByLane<Product, kIsOfB>,
      SummingFragments<Product, kIsOfB, kAlike, kIsOfB ? 1 : Shape::kM / Product::Shape::kM>>;
};

// A mainloop with one of those for its warp-level product.
template <class Mma, bool kIsOfB>
struct WithLineSums;

template <class Shape, class A, class SharedA, cutlass::arch::CacheOperation::Kind kCacheA, class B,
          class SharedB, cutlass::arch::CacheOperation::Kind kCacheB, class Policy, int kStages,
          bool kIsOfB>
struct WithLineSums<cutlass::conv::threadblock::ImplicitGemmMultistage<
                        Shape, A, SharedA, kCacheA, B, SharedB, kCacheB, Policy, kStages>,
                    kIsOfB> {
  using Type = cutlass::conv::threadblock::ImplicitGemmMultistage<
      Shape, A, SharedA, kCacheA, B, SharedB, kCacheB, LineSumsPolicy<Shape, Policy, kIsOfB>,
      kStages>;
};

template <class Shape, class A, class SharedA, class B, class SharedB, class Sum, class Layout,
          class Policy, class... Rest, bool kIsOfB>
struct WithLineSums<cutlass::conv::threadblock::ImplicitGemmPipelined<Shape, A, SharedA, B, SharedB,
                                                                      Sum, Layout, Policy, Rest...>,
                    kIsOfB> {
  using Type = cutlass::conv::threadblock::ImplicitGemmPipelined<
      Shape, A, SharedA, B, SharedB, Sum, Layout, LineSumsPolicy<Shape, Policy, kIsOfB>, Rest...>;
};

}  // namespace cutlass_conv
