// Checksums of 16-bit tensors: the sum of each element's bits times a hash of its index.
#include "api.h"
#include "tensor_list.cuh"

namespace te_backend {
namespace {

using Sum = unsigned long long;
constexpr int kThreads = 256, kInFlight = 8, kPerBlock = kThreads * kInFlight * kQuad;
using Tensors = TensorList<ChecksumPointers, kPerBlock>;

__device__ __forceinline__ unsigned hash(int64_t index) {
  const unsigned spread = static_cast<unsigned>(index + 1) * 0x9e3779b1u;
  return (spread ^ (spread >> 15)) | 1u;
}

template <bool kWhole>
__device__ __forceinline__ Sum sum_of_thread(const ChecksumPointers& own, int64_t start) {
  Vector<uint16_t, kQuad> quads[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    quads[i] = load_quad<uint16_t, kWhole>(own.values, start + i * kThreads * kQuad, own.size);
  }
  Sum sum = 0;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      sum += Sum{quads[i].at[j]} * hash(start + i * kThreads * kQuad + j);
    }
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads) checksum_kernel(const __grid_constant__ Tensors list) {
  __shared__ Sum of_warps[kThreads / 32];
  wait_for_earlier_kernels();
  const int index = list.index();
  const ChecksumPointers& own = list.tensors[index];
  const int64_t first = list.first_element(index), start = first + threadIdx.x * kQuad;
  const bool whole = first + kPerBlock <= own.size && holds_quads<uint16_t>(own.values);
  Sum sum = whole ? sum_of_thread<true>(own, start) : sum_of_thread<false>(own, start);
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, lanes);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / 32; ++warp) sum += of_warps[warp];
    atomicAdd(own.sum.as<Sum>(), sum);
  }
}

}  // namespace

void add_checksums(DeviceStream stream, const std::vector<ChecksumPointers>& tensors) {
  launch_over(stream, checksum_kernel, kThreads, tensors);
}

}  // namespace te_backend
