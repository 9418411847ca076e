// What nvcc makes of ordinary CUDA C++: the maths library, calls, and every kind of memory.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

struct Params {
  const double* x;
  double* out;
  int count;
  int weights[13];
};

__constant__ double kPowers[4] = {1, 10, 100, 1000};
__device__ int primes[4] = {2, 3, 5, 7};

// Its pointer is generic, since it is given each state space in turn.
__device__ __noinline__ int sum(const int* values, int count) {
  int total = 0;
  for (int i = 0; i < count; ++i) total += values[i];
  return total;
}

template <class T, class Put>
__device__ void maths(T x, Put put) {
  put(exp(x)), put(erf(x)), put(1 / (1 + exp(-x))), put(tanh(x)), put(log(fabs(x)));
  put(sqrt(fabs(x))), put(sin(x * T(0x1p40))), put(pow(fabs(x), T(1.5))), put(rint(x));
}

extern "C" __global__ void ordinary(const __grid_constant__ Params params) {
  __shared__ int fixed[64];
  extern __shared__ int dynamic[];
  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t, own[9];
  fixed[t] = t, dynamic[t] = 2 * t;
  for (int j = 0; j < 9; ++j) own[j] = i * j;
  __syncthreads();
  if (i >= params.count) return;

  double* out = params.out + i;
  auto put = [&](double value) { *out = value, out += params.count; };
  maths(params.x[i], put);
  maths(float(params.x[i]), put);
  put(sum(own, i % 10)), put(sum(fixed, t)), put(sum(dynamic, t));
  put(sum(params.weights, i % 14)), put(sum(primes, i % 5));
  put(params.weights[i % 13] * kPowers[i % 4]);
  put((long long)params.weights[12] * i * i * i * 1009 / (i + 7));
  __half2 half = __floats2half2_rn(i % 40, 0.5f);
  put(__low2float(__hfma2(half, half, __lowhigh2highlow(half))));
  put(__bfloat162float(__hmax(__hadd(__int2bfloat16_rn(i), __float2bfloat16(1)), 9)));
}
