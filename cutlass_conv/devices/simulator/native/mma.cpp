// mma.sync, and the instructions that move its fragments.
#include <algorithm>

#include "memory.h"
#include "tiles.h"

namespace simulator {
namespace {

enum class Sum { kFloat, kWrapping, kSaturating };

// Operands: the registers of D, A, B and C.
template <class A, class B, int kRows, int kDepth, Sum kSum>
void mma(Warp& warp, const Instruction& in, Mask) {
  if (!warp.converge_whole(in)) return;
  constexpr int kHalves = kRows / 8, kSteps = kDepth / A::kPerRow, kSums = 2 * kHalves;
  const u32 *d = in.operands, *a = d + kSums, *b = a + kHalves * kSteps, *c = b + kSteps;
  alignas(32) float left[kHalves][8][kDepth], right[8][kDepth];
#pragma GCC unroll 2
  for (int step = 0; step < kSteps; ++step) {
    decode_register<B>(warp.at<char>(b[step]), right, step * B::kPerRow);
#pragma GCC unroll 2
    for (int half = 0; half < kHalves; ++half) {
      decode_register<A>(warp.at<char>(a[step * kHalves + half]), left[half], step * A::kPerRow);
    }
  }
  Floats columns[kDepth], sums[kSums][4];
  transpose(right, columns);
  for (int half = 0; half < kHalves; ++half) {
    multiply(left[half], columns, sums[2 * half], sums[2 * half + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kSums; ++i) {
    if constexpr (kSum == Sum::kFloat) {
#pragma GCC unroll 4
      for (int part = 0; part < 4; ++part) sums[i][part] += warp.at<Floats>(c[i])[part];
    } else {
      s32 totals[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        s64 total = s64(warp.at<s32>(c[i])[lane]) + s32(sums[i][lane / 8][lane % 8]);
        totals[lane] =
            kSum == Sum::kWrapping ? total : std::clamp<s64>(total, INT32_MIN, INT32_MAX);
      }
      std::memcpy(sums[i], totals, sizeof totals);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kSums; ++i) {
    Floats* out = warp.at<Floats>(d[i]);
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) out[part] = sums[i][part];
  }
  warp.context->counters.tensor_macs += kRows * 8 * kDepth;
}

// Copies an 8x8 matrix of 16-bit elements, given where each row is on either side.
template <bool kTransposed, class To, class From>
inline void copy_matrix(To to, From from) {
  using Row = u16 __attribute__((vector_size(kRowBytes)));
  constexpr Row kLow = {0, 8, 1, 9, 2, 10, 3, 11}, kHigh = {4, 12, 5, 13, 6, 14, 7, 15};
  Row rows[8], mixed[8];
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) rows[i] = read<Row>(from(i));
  // Three perfect shuffles of 64 elements swap the row and column bits of their index.
#pragma GCC unroll 3
  for (int pass = 0; pass < (kTransposed ? 3 : 0); ++pass) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      mixed[i] = __builtin_shuffle(rows[i / 2], rows[i / 2 + 4], i % 2 ? kHigh : kLow);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) std::memcpy(to(i), &rows[i], kRowBytes);
}

// Operands: one register for each matrix, then the address that each of 8 lanes gives of a row.
template <Use kUse, int kCount, bool kTransposed>
void move_matrices(Warp& warp, const Instruction& in, Mask) {
  if (!warp.converge_whole(in)) return;
  char* hosts[kLanes];
  locate_lanes(warp, kAllLanes >> (kLanes - 8 * kCount), Space(in.mode), in.operands[kCount],
               in.immediate, kRowBytes, kUse, hosts);
  for (int matrix = 0; matrix < kCount; ++matrix) {
    char* cells = warp.at<char>(in.operands[matrix]);
    auto in_register = [=](int row) { return cells + row * kRowBytes; };
    auto in_memory = [&](int row) { return hosts[8 * matrix + row]; };
    if (kUse == Use::kRead) {
      copy_matrix<kTransposed>(in_register, in_memory);
    } else {
      copy_matrix<kTransposed>(in_memory, in_register);
    }
  }
}

template <Use kUse>
void define_matrix_moves(const char* name) {
  define(name, "x1", move_matrices<kUse, 1, false>);
  define(name, "x2", move_matrices<kUse, 2, false>);
  define(name, "x4", move_matrices<kUse, 4, false>);
  define(name, "x1.trans", move_matrices<kUse, 1, true>);
  define(name, "x2.trans", move_matrices<kUse, 2, true>);
  define(name, "x4.trans", move_matrices<kUse, 4, true>);
}

template <class A, class B>
void define_integer_mma(const char* types) {
  define("mma.m8n8k16", types, mma<A, B, 8, 16, Sum::kWrapping>);
  define("mma.m16n8k32", types, mma<A, B, 16, 32, Sum::kWrapping>);
  define("mma.m8n8k16.satfinite", types, mma<A, B, 8, 16, Sum::kSaturating>);
  define("mma.m16n8k32.satfinite", types, mma<A, B, 16, 32, Sum::kSaturating>);
}

}  // namespace

void define_matrix_operations() {
  define("mma.m16n8k8", "f32.f16.f16.f32", mma<F16, F16, 16, 8, Sum::kFloat>);
  define("mma.m16n8k16", "f32.f16.f16.f32", mma<F16, F16, 16, 16, Sum::kFloat>);
  define("mma.m16n8k8", "f32.bf16.bf16.f32", mma<Bf16, Bf16, 16, 8, Sum::kFloat>);
  define("mma.m16n8k16", "f32.bf16.bf16.f32", mma<Bf16, Bf16, 16, 16, Sum::kFloat>);
  define("mma.m16n8k8", "f32.tf32.tf32.f32", mma<Tf32, Tf32, 16, 8, Sum::kFloat>);
  define("mma.m16n8k32", "f32.e4m3.e4m3.f32", mma<E4m3, E4m3, 16, 32, Sum::kFloat>);
  define("mma.m16n8k32", "f32.e5m2.e5m2.f32", mma<E5m2, E5m2, 16, 32, Sum::kFloat>);
  define_integer_mma<S8, S8>("s32.s8.s8.s32");
  define_integer_mma<U8, S8>("s32.u8.s8.s32");
  define_matrix_moves<Use::kRead>("ldmatrix");
  define_matrix_moves<Use::kWrite>("stmatrix");
}

}  // namespace simulator
