// The entry point of a kernel: one struct by value, and one block of dynamic shared memory.
#pragma once

#ifdef __CUDACC__

#define CUTLASS_CONV_ENTRY(name, Kernel, threads, min_blocks)       \
  extern "C" __global__ void __launch_bounds__(threads, min_blocks) \
      name(const __grid_constant__ Kernel::Params params) {         \
    cutlass_conv::enter<Kernel>(params);                            \
  }

namespace cutlass_conv {

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(1024) char shared[];
  return reinterpret_cast<T*>(shared);
}

template <class T>
__device__ __forceinline__ T& shared_at(int byte) {
  return *reinterpret_cast<T*>(dynamic_shared<char>() + byte);
}

// Programmatic dependent launch. A block may start while the launch before it is still running, so
// each thread calls this before it touches global memory. The next launch may then start in turn.
__device__ __forceinline__ void await_earlier_launches() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The base of a kernel that makes that call itself, once it has set up shared memory.
struct SetsUpEarly {};

template <class Kernel>
__device__ __forceinline__ void enter(const typename Kernel::Params& params) {
  if constexpr (!__is_base_of(SetsUpEarly, Kernel)) await_earlier_launches();
  Kernel::run(params);
}

}  // namespace cutlass_conv

#else

// Built with a host compiler, the same source becomes the library that fills in the struct.
#define CUTLASS_CONV_EXPORT extern "C" __attribute__((visibility("default")))
#define CUTLASS_CONV_ENTRY(name, Kernel, threads, min_blocks)                          \
  CUTLASS_CONV_EXPORT int params_bytes() { return sizeof(Kernel::Params); }            \
  CUTLASS_CONV_EXPORT int shared_bytes() { return sizeof(Kernel::SharedStorage); }     \
  CUTLASS_CONV_EXPORT int block_threads() { return Kernel::kThreads; }                 \
  CUTLASS_CONV_EXPORT int arguments_bytes() { return sizeof(Kernel::Arguments); }      \
  CUTLASS_CONV_EXPORT int make_params(const Kernel::Arguments* arguments, void* out) { \
    return Kernel::make_params(*arguments, out);                                       \
  }

#endif
