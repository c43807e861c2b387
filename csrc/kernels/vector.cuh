// Short vectors in registers, and the dispatch from a dtype to its element type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "launch.cuh"

namespace te_backend {

constexpr int kLane = 8;  // elements that one thread moves at a time
constexpr unsigned kWholeWarp = 0xffffffffu;

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

template <int N>
using Floats = Vector<float, N>;

// 16-bit elements two at a time, as the hardware's packed instructions take them.
template <typename T, int N>
__device__ __forceinline__ auto* pairs(Vector<T, N>& vector) {
  return reinterpret_cast<std::conditional_t<std::is_same_v<T, half>, half2, nv_bfloat162>*>(
      &vector);
}

// Row and column numbers fit 32 bits, and their product is taken in 64.
template <typename T>
__device__ __forceinline__ T* element(T* matrix, unsigned row, unsigned stride, unsigned col) {
  return matrix + (uint64_t{row} * stride + col);
}

// Copied as words, because the compiler splits a struct of 16-bit elements into 16-bit moves.
template <typename T, int N>
__device__ __forceinline__ void copy(Vector<T, N>* to, const Vector<T, N>* from) {
  if constexpr (sizeof(Vector<T, N>) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < sizeof(Vector<T, N>) / 16; ++i) {
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
    }
  } else {
    *to = *from;
  }
}

template <typename T>
__device__ __forceinline__ void clear(Vector<T, kLane>& vector) {
#pragma unroll
  for (int i = 0; i < sizeof vector / 16; ++i) reinterpret_cast<uint4*>(&vector)[i] = uint4{};
}

template <int N, typename T>
__device__ __forceinline__ Vector<T, N> load(const T* from) {
  Vector<T, N> vector;
  copy(&vector, reinterpret_cast<const Vector<T, N>*>(from));
  return vector;
}

template <int N, typename T>
__device__ __forceinline__ void store(T* to, const Vector<T, N>& vector) {
  copy(reinterpret_cast<Vector<T, N>*>(to), &vector);
}

// The first `count` elements, and zeros after them. `whole` promises alignment and no partial lane.
template <typename T>
__device__ __forceinline__ Vector<T, kLane> load_up_to(const T* from, int count, bool whole) {
  Vector<T, kLane> vector{};
  if (whole) {
    if (count > 0) vector = load<kLane>(from);
  } else {
#pragma unroll
    for (int i = 0; i < kLane; ++i) {
      if (i < count) vector.at[i] = from[i];
    }
  }
  return vector;
}

template <typename T>
__device__ __forceinline__ void store_up_to(T* to, const Vector<T, kLane>& vector, int count,
                                            bool whole) {
  if (whole) {
    if (count > 0) store(to, vector);
  } else {
#pragma unroll
    for (int i = 0; i < kLane; ++i) {
      if (i < count) to[i] = vector.at[i];
    }
  }
}

template <typename T, int N>
__device__ __forceinline__ Floats<N> widen(const Vector<T, N>& vector) {
  Floats<N> values;
  if constexpr (std::is_same_v<T, nv_bfloat16> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const unsigned pair = reinterpret_cast<const unsigned*>(&vector)[i];
      values.at[2 * i] = __uint_as_float(pair << 16);
      values.at[2 * i + 1] = __uint_as_float(pair & 0xffff0000u);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = static_cast<float>(vector.at[i]);
  }
  return values;
}

template <typename T, int N>
__device__ __forceinline__ Vector<T, N> narrow(const Floats<N>& values) {
  Vector<T, N> vector;
  if constexpr (N == 1 || sizeof(T) == 4) {
#pragma unroll
    for (int i = 0; i < N; ++i) vector.at[i] = static_cast<T>(values.at[i]);
  } else {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float2 pair{values.at[2 * i], values.at[2 * i + 1]};
      if constexpr (std::is_same_v<T, half>) {
        pairs(vector)[i] = __float22half2_rn(pair);
      } else {
        pairs(vector)[i] = __float22bfloat162_rn(pair);
      }
    }
  }
  return vector;
}

template <int N>
__device__ __forceinline__ Floats<N> times(Floats<N> a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a.at[i] *= b.at[i];
  return a;
}

template <int N>
__device__ __forceinline__ Floats<N> times(Floats<N> values, float factor) {
  for (float& value : values.at) value *= factor;
  return values;
}

// The sum of two vectors, rounded to T as torch's own addition would leave it.
template <typename T>
__device__ __forceinline__ Vector<T, kLane> add(const Vector<T, kLane>& a,
                                                const Vector<T, kLane>& b) {
  Floats<kLane> sum = widen(a);
  const Floats<kLane> other = widen(b);
#pragma unroll
  for (int i = 0; i < kLane; ++i) sum.at[i] += other.at[i];
  return narrow<T>(sum);
}

// a + b * factor in FP32, rounded to T once.
template <typename T, int N>
__device__ __forceinline__ Vector<T, N> add_scaled(const Vector<T, N>& a, const Vector<T, N>& b,
                                                   float factor) {
  Floats<N> sum = widen(a);
  const Floats<N> other = times(widen(b), factor);
#pragma unroll
  for (int i = 0; i < N; ++i) sum.at[i] += other.at[i];
  return narrow<T>(sum);
}

// The sum over each aligned group of kLanes lanes.
template <int kLanes>
__device__ __forceinline__ float sum_across(float sum) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
  return sum;
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float kLog2E = 1.4426950408889634f;

// Calls `function` with a value of the element type that `dtype` names.
template <typename Function>
void dispatch(DType dtype, Function function) {
  switch (dtype) {
    case DType::kFloat32:
      return function(float{});
    case DType::kFloat16:
      return function(half{});
    case DType::kBFloat16:
      return function(nv_bfloat16{});
    default:
      throw std::invalid_argument("kernels read FP32, FP16 or BF16");
  }
}

template <typename Function>
void dispatch(bool flag, Function function) {
  flag ? function(std::true_type{}) : function(std::false_type{});
}

}  // namespace te_backend
