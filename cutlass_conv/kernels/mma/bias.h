// The bias gradient of wgrad on tensor cores. A is dY with its channels for rows, so a warp that
// has a fragment of it in registers can sum those rows as well.
#pragma once

#include "common/arguments.h"
#include "cutlass/conv/threadblock/implicit_gemm_multistage.h"

namespace cutlass_conv {

// A warp-level product whose accumulators go on with two row sums for each 16 rows, and last the
// bits that say which of those this warp takes. 16-bit rows are multiplied with ones. In TF32 that
// would round them, so they are added first, and each lane of four then has a part of the sum.
template <class Product>
struct SummingRows : Product {
  using Arch = typename Product::ArchMmaOperator;
  using Products = typename Product::FragmentC;
  static constexpr int kDown = Product::MmaIterations::kRow, kFirst = Products::kElements;
  static constexpr bool kIsTf32 = sizeof(typename Product::ElementA) == 4;
  using FragmentC = cutlass::Array<float, kFirst + 2 * kDown + 1>;

  struct TransformedFragmentA {
    typename Product::TransformedFragmentA converted;
    float rows[2 * kDown];
  };

  CUTLASS_DEVICE void transform(TransformedFragmentA& to_a,
                                typename Product::TransformedFragmentB& to_b,
                                const typename Product::FragmentA& a,
                                const typename Product::FragmentB& b) const {
    Product::transform(to_a.converted, to_b, a, b);
    if constexpr (kIsTf32) {
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) {
        to_a.rows[i] = a[i / 2 * 4 + i % 2] + a[i / 2 * 4 + i % 2 + 2];
      }
    }
  }

  CUTLASS_DEVICE void operator()(FragmentC& d, const TransformedFragmentA& a,
                                 const typename Product::TransformedFragmentB& b,
                                 const FragmentC& c) const {
    d = c;
    Products& products = reinterpret_cast<Products&>(d);
    Product::operator()(products, a.converted, b, products);
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      float* sums = d.data() + kFirst + 2 * m;
      if constexpr (kIsTf32) {
        sums[0] += a.rows[2 * m], sums[1] += a.rows[2 * m + 1];
      } else if (takes(d, m)) {
        typename Arch::FragmentB ones;
        typename Arch::FragmentC own;
        ones.fill(typename Arch::ElementB(1)), own.clear();
        this->mma(own, reinterpret_cast<const typename Arch::FragmentA*>(&a.converted)[m], ones,
                  own);
        sums[0] += own[0], sums[1] += own[2];
      }
    }
  }

  static CUTLASS_DEVICE bool takes(const FragmentC& sums, int m) {
    return __float_as_int(sums[kFirst + 2 * kDown]) >> m & 1;
  }

  // The `warps` along a row of tiles share its rows, and this is number `warp` of them.
  static CUTLASS_DEVICE FragmentC start(int warp, int warps) {
    int bits = 0;
#pragma unroll
    for (int m = 0; m < kDown; ++m) bits |= (m % warps == warp) << m;
    FragmentC sums;
    sums.clear();
    sums[kFirst + 2 * kDown] = __int_as_float(bits);
    return sums;
  }

  // `to` is for the warp's first row, and `rows` exist from there on.
  static CUTLASS_DEVICE void write(const FragmentC& sums, float* to, int rows) {
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i) {
      float total = sums[kFirst + i];
      if constexpr (kIsTf32) {
        total += __shfl_xor_sync(~0u, total, 1);
        total += __shfl_xor_sync(~0u, total, 2);
      }
      const int row = 8 * i + threadIdx.x % 32 / 4;
      if (takes(sums, i / 2) && threadIdx.x % 4 == 0 && row < rows) to[row] = total;
    }
  }
};

// A mainloop with `SummingRows` for its warp-level product.
template <class Mma>
struct WithRowSums;

template <class Policy>
struct RowSumsPolicy : Policy {
  using Operator = SummingRows<typename Policy::Operator>;
};

template <class Shape, class A, class SharedA, cutlass::arch::CacheOperation::Kind kCacheA, class B,
          class SharedB, cutlass::arch::CacheOperation::Kind kCacheB, class Policy, int kStages>
struct WithRowSums<cutlass::conv::threadblock::ImplicitGemmMultistage<
    Shape, A, SharedA, kCacheA, B, SharedB, kCacheB, Policy, kStages>> {
  using Type =
      cutlass::conv::threadblock::ImplicitGemmMultistage<Shape, A, SharedA, kCacheA, B, SharedB,
                                                         kCacheB, RowSumsPolicy<Policy>, kStages>;
};

}  // namespace cutlass_conv
