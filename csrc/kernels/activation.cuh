// The activation functions and their derivatives.
#pragma once

#include "api.h"
#include "vector.cuh"

namespace te_backend {

// SiLU and GELU's tanh form are both x * sigmoid(a x + b x^3).
struct Nonlinearity {
  Activation function;
  float a, b;

  explicit Nonlinearity(Activation function)
      : function(function),
        a(function == Activation::kSilu ? 1.f : 1.5957691216057308f),
        b(function == Activation::kSilu ? 0.f : 1.5957691216057308f * 0.044715f) {}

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

}  // namespace te_backend
