// The activation functions and their derivatives.
#pragma once

#include "api.h"
#include "vector.cuh"

namespace te_backend {

// SiLU, quick GELU and GELU's tanh form are all x * sigmoid(a x + b x^3).
struct Nonlinearity {
  Activation function;
  float a, b;

  explicit Nonlinearity(Activation function)
      : function(function),
        a(function == Activation::kSilu        ? 1.f
          : function == Activation::kQuickGelu ? 1.702f
                                               : 1.5957691216057308f),
        b(function == Activation::kGeluTanh ? a * 0.044715f : 0.f) {}

  // A caller that ignores `slope` does not pay for it.
  template <int N>
  __device__ __forceinline__ void apply(const Floats<N>& input, Floats<N>& value,
                                        Floats<N>& slope) const {
    if (function == Activation::kSquaredRelu) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float positive = input.at[i] < 0 ? 0 : input.at[i];
        value.at[i] = positive * positive;
        slope.at[i] = 2 * positive;
      }
    } else if (function == Activation::kGelu) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float x = input.at[i], cdf = fmaf(erff(x * 0.7071067811865476f), 0.5f, 0.5f);
        value.at[i] = x * cdf;
        slope.at[i] = fmaf(x * 0.3989422804014327f, fast_exp2(x * x * (-0.5f * kLog2E)), cdf);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float x = input.at[i], bx = b * x;
        float sigmoid = 1 + fast_exp2(fmaf(bx, x, a) * (x * -kLog2E));
        asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
        value.at[i] = x * sigmoid;
        slope.at[i] = fmaf(value.at[i] * (1 - sigmoid), fmaf(3 * bx, x, a), sigmoid);
      }
    }
  }
};

inline bool is_plain(Gate gate) { return gate.limit == INFINITY && gate.offset == 0; }

// Applies a Gate. The comparisons let a NaN through. Most models have a plain one, and their
// kernels are built without `kMayAct`. Those of the FP8 input branch instead, to build faster.
template <bool kMayAct>
struct Gating : Gate {
  bool acts;

  explicit Gating(Gate gate) : Gate(gate), acts(!is_plain(gate)) {}

  template <int N>
  __device__ __forceinline__ Floats<N> argument(Floats<N> values) const {
    if (kMayAct && acts) {
      for (float& x : values.at) x = x > limit ? limit : x;
    }
    return values;
  }
  template <int N>
  __device__ __forceinline__ Floats<N> factor(Floats<N> values) const {
    if (kMayAct && acts) {
      for (float& x : values.at) x = (fabsf(x) > limit ? copysignf(limit, x) : x) + offset;
    }
    return values;
  }
  // As with torch's clamp, an input that is exactly at the limit still gets its gradient.
  template <int N>
  __device__ __forceinline__ void stop_clamped(const Floats<N>& argument, Floats<N>& grad_argument,
                                               const Floats<N>& factor,
                                               Floats<N>& grad_factor) const {
    if (kMayAct && acts) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (argument.at[i] > limit) grad_argument.at[i] = 0;
        if (fabsf(factor.at[i]) > limit) grad_factor.at[i] = 0;
      }
    }
  }
};

// Rounded, as if the bias had been added to the stored input.
template <typename T, int N>
__device__ __forceinline__ Vector<T, N> with_bias(const Vector<T, N>& input, const T* bias,
                                                  unsigned col) {
  Vector<T, N> sum;
  copy(&sum, &input);
  if (bias) {
    const Vector<T, N> biased = add_scaled(input, load<N>(bias + col), 1.f);
    copy(&sum, &biased);
  }
  return sum;
}

}  // namespace te_backend
