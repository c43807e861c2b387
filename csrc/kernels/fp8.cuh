// FP8 arithmetic: amax, the scale that follows from it, and the conversion itself.
#pragma once

#include <cuda_fp8.h>

#include "vector.cuh"

namespace te_backend {

constexpr int kBlock = 128;      // side of a scaling block, and of a tile
constexpr int kFp8Padding = 16;  // cuBLASLt wants FP8 extents in multiples of this

// Unlike fmaxf, this keeps a NaN.
__device__ __forceinline__ float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <int N>
__device__ __forceinline__ float amax_of(const Floats<N>& values) {
  float amax = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) amax = larger(amax, fabsf(values.at[i]));
  return amax;
}

template <typename T, std::enable_if_t<sizeof(T) == 2, int> = 0>
__device__ __forceinline__ float amax_of(Vector<T, kLane> vector) {
  auto amax = __habs2(pairs(vector)[0]);
#pragma unroll
  for (int i = 1; i < kLane / 2; ++i) amax = __hmax2_nan(amax, __habs2(pairs(vector)[i]));
  return static_cast<float>(__hmax_nan(amax.x, amax.y));
}

// The conversion saturates, which would hide an Inf. Adding x * 0 makes it a NaN first.
template <typename T>
__device__ __forceinline__ Vector<T, kLane> infinities_to_nan(Vector<T, kLane> vector) {
  if constexpr (sizeof(T) == 4) {
    for (float& x : vector.at) x = fmaf(x, 0.f, x);
  } else {
#pragma unroll
    for (int i = 0; i < kLane / 2; ++i) {
      auto& x = pairs(vector)[i];
      x = __hfma2(x, std::decay_t<decltype(x)>{T(0.f), T(0.f)}, x);
    }
  }
  return vector;
}

// The amax over each aligned group of kLanes lanes.
template <int kLanes>
__device__ __forceinline__ float amax_across(float amax) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    amax = larger(amax, __shfl_xor_sync(kWholeWarp, amax, step));
  }
  return amax;
}

__device__ __forceinline__ bool usable(float amax) { return amax > 0 && amax < INFINITY; }
__device__ __forceinline__ float largest_fp8(bool e5m2) { return e5m2 ? 57344.f : 448.f; }

// Scales stop at 2^126, so that their inverses are normal numbers too.
__device__ __forceinline__ float exact_scale(float amax, bool e5m2) {
  return usable(amax) ? fminf(largest_fp8(e5m2) / amax, 0x1p126f) : 1.f;
}

// exact_scale rounded down to a power of two. Subtracting the bit patterns borrows from the
// exponent exactly when the quotient of the mantissas is below one.
__device__ __forceinline__ float power_of_two_scale(float amax, bool e5m2) {
  const int difference = min(__float_as_int(largest_fp8(e5m2)) - __float_as_int(amax), 126 << 23);
  return usable(amax) ? __int_as_float((difference + (127 << 23)) & 0x7f800000) : 1.f;
}

__device__ __forceinline__ float invert_power_of_two(float scale) {
  return __int_as_float((254 << 23) - __float_as_int(scale));
}

template <int N>
using Fp8Words = Vector<unsigned, N / 4>;

template <__nv_fp8_interpretation_t kFormat, int N>
__device__ __forceinline__ Fp8Words<N> convert(const Floats<N>& x) {
  Fp8Words<N> words;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const unsigned low = __nv_cvt_float2_to_fp8x2({x.at[i], x.at[i + 1]}, __NV_SATFINITE, kFormat);
    const unsigned high =
        __nv_cvt_float2_to_fp8x2({x.at[i + 2], x.at[i + 3]}, __NV_SATFINITE, kFormat);
    words.at[i / 4] = low | high << 16;
  }
  return words;
}

template <int N>
__device__ __forceinline__ Fp8Words<N> quantize(Floats<N> values, float scale, bool e5m2) {
  for (float& value : values.at) value *= scale;
  return e5m2 ? convert<__NV_E5M2>(values) : convert<__NV_E4M3>(values);
}

template <int N>
__device__ __forceinline__ Floats<N> dequantize_e4m3(const Vector<uint8_t, N>& bytes,
                                                     float scale_inv) {
  Floats<N> values;
  if constexpr (N == 1) {
    values.at[0] = __half2float(__nv_cvt_fp8_to_halfraw(bytes.at[0], __NV_E4M3)) * scale_inv;
  } else {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const auto two_bytes = reinterpret_cast<const __nv_fp8x2_storage_t*>(&bytes)[i];
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(two_bytes, __NV_E4M3));
      values.at[2 * i] = pair.x * scale_inv;
      values.at[2 * i + 1] = pair.y * scale_inv;
    }
  }
  return values;
}

}  // namespace te_backend
