// Turns an activation of any layout into packed channels-last bytes, with each group's channels
// padded by the code of zero. A thread makes one run of channels of one pixel, so the transposition
// is in registers.
#pragma once

#include "common/codes.h"
#include "common/entry.h"
#include "int8_fp8/arguments.h"

namespace cutlass_conv {

template <class Code, int kThreads>
struct Quantize {
  struct Params {
    Tensor from;
    int64_t channel_stride;
    FloatType type;
    const float *scale, *offset;  // the latter is subtracted first, if it is not null
    uint32_t* to;
    int64_t pixels, channels;  // the latter in one group, before padding
    Divisor frames, rows, columns;
    Divisor runs, runs_per_group;
    int64_t run;         // 16 channels, or a stem's 4
    int64_t lanes_log2;  // so many neighbouring threads take the same run of neighbouring pixels
    int64_t is_aligned;  // a whole run can be loaded as vectors
  };

  template <class Element, int kRun>
  static CUTLASS_CONV_DEVICE void convert(const Params& p, int64_t from, int64_t to, int count) {
    constexpr int kVector = 16 / sizeof(Element) < kRun ? 16 / sizeof(Element) : kRun;
    const Element* source = static_cast<const Element*>(p.from.data) + from;
    Vector<Element, kVector> loaded[kRun / kVector] = {};
    if (p.is_aligned) {
#pragma unroll
      for (int i = 0; i < kRun; i += kVector) {
        if (i < count) {
          loaded[i / kVector] = *reinterpret_cast<const Vector<Element, kVector>*>(source + i);
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < count) loaded[i / kVector].at[i % kVector] = source[i * p.channel_stride];
      }
    }

    const float factor = __frcp_rn(*p.scale), offset = p.offset ? *p.offset : 0;
    float values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] = (float(loaded[i / kVector].at[i % kVector]) - offset) * factor;
    }
    reinterpret_cast<Run<Code, kRun>*>(p.to)[to] = stored_run<Code, kRun>(values);
  }

  template <class Element>
  static CUTLASS_CONV_DEVICE void convert(const Params& p, int64_t from, int64_t to, int count) {
    if (p.run == 16) {
      convert<Element, 16>(p, from, to, count);
    } else {
      convert<Element, 4>(p, from, to, count);
    }
  }

  static CUTLASS_CONV_DEVICE void run(const Params& p) {
    const int index = blockIdx.x * kThreads + threadIdx.x, shift = p.lanes_log2;
    int rest = index >> shift;
    int group = p.runs.divmod(rest);
    int n = rest << shift | index & ((1 << shift) - 1);
    if (n >= int(p.pixels)) return;
    const int64_t to = n * p.runs.value + group;
    const int first = p.runs_per_group.divmod(group) * int(p.run), count = int(p.channels) - first;
    const int w = p.columns.divmod(n), h = p.rows.divmod(n), d = p.frames.divmod(n);
    const int64_t from = n * p.from.n + d * p.from.d + h * p.from.h + w * p.from.w +
                         (group * p.channels + first) * p.channel_stride;
    if (p.type == FloatType::kF16) {
      convert<__half>(p, from, to, count);
    } else if (p.type == FloatType::kBf16) {
      convert<__nv_bfloat16>(p, from, to, count);
    } else {
      convert<float>(p, from, to, count);
    }
  }
};

}  // namespace cutlass_conv
