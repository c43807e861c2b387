// A checksum for each segment of some tensors, and the comparison of a sample of them.
#include "api.h"
#include "vector.cuh"

namespace te_backend {
namespace {

using Sum = unsigned long long;
constexpr int kWarps = 4, kInFlight = 16;
constexpr int kSegmentBytes = 32 * kInFlight * sizeof(uint4);  // as in ops/fingerprint.py

__host__ __device__ int64_t segments_each(const Fingerprint& print) {
  return ceil_div(print.bytes, kSegmentBytes);
}

__device__ __forceinline__ Sum term(unsigned word, int index) {
  const unsigned spread = (index + 1) * 0x9e3779b1u;
  return Sum{word} * ((spread ^ (spread >> 15)) | 1u);
}

// The sum of each 32-bit word times a hash of its index. All lanes of the warp get it.
__device__ __forceinline__ Sum sum_of_segment(const Fingerprint& print, int64_t segment) {
  const int64_t each = segments_each(print), start = segment % each * kSegmentBytes;
  const uint8_t* from = print.addresses.as<const uint8_t*>()[segment / each] + start;
  const int size = min(print.bytes - start, int64_t{kSegmentBytes}), lane = threadIdx.x % 32;
  Sum sum = 0;
  if (size == kSegmentBytes && reinterpret_cast<uintptr_t>(from) % sizeof(uint4) == 0) {
    uint4 words[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      words[i] = __ldg(reinterpret_cast<const uint4*>(from) + 32 * i + lane);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = 4 * (32 * i + lane);
      sum += term(words[i].x, at) + term(words[i].y, at + 1) + term(words[i].z, at + 2) +
             term(words[i].w, at + 3);
    }
  } else {
#pragma unroll 16
    for (int at = lane; at < size; at += 32) sum += term(unsigned{from[at]} << at % 4 * 8, at / 4);
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, lanes);
  return sum;
}

__device__ __forceinline__ int64_t warp_index() {
  return int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
}

__global__ void __launch_bounds__(32 * kWarps) take_kernel(Fingerprint print, int64_t segments) {
  wait_for_earlier_kernels();
  if (warp_index() >= segments) return;
  const Sum sum = sum_of_segment(print, warp_index());
  if (threadIdx.x % 32 == 0) print.sums.as<Sum>()[warp_index()] = sum;
}

__global__ void __launch_bounds__(32 * kWarps)
    compare_kernel(Fingerprint print, int64_t segments, int first, int stride, int* report,
                   float* spoilt, int spoilt_size) {
  wait_for_earlier_kernels();
  const int64_t segment = first + warp_index() * stride;
  if (segment >= segments) return;
  const Sum expected = print.sums.as<Sum>()[segment];
  if (sum_of_segment(print, segment) == expected) return;
  if (threadIdx.x % 32 == 0) *report = 1;
  for (int at = threadIdx.x % 32; at < spoilt_size; at += 32) spoilt[at] = NAN;
}

}  // namespace

void take_fingerprint(DeviceStream stream, Fingerprint print) {
  const DeviceGuard guard(stream.device);
  const int64_t segments = print.count * segments_each(print);
  launch(stream, take_kernel, ceil_div(segments, kWarps), 32 * kWarps, 0, print, segments);
}

void compare_fingerprint(DeviceStream stream, Fingerprint print, int first, int stride,
                         Address report, Address spoilt, int spoilt_size) {
  const DeviceGuard guard(stream.device);
  const int64_t segments = print.count * segments_each(print);
  launch(stream, compare_kernel, ceil_div(segments, kWarps * stride), 32 * kWarps, 0, print,
         segments, first, stride, report.as<int>(), spoilt.as<float>(), spoilt_size);
}

}  // namespace te_backend
