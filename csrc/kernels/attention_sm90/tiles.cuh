// The FP8 copies of attention's inputs, and their scales.
//
// A copy is [batch * heads, tokens, width] bytes, padded with zeros. It lies in global memory just
// as the tensor cores read it from shared memory, so that a tile is one plain bulk copy. They sum
// FP8 only along lines, so there are two forms of each panel of 64 tokens: `rows` has a line for
// each token, and `columns` a line for each feature.
#pragma once

#include "../fp8.cuh"
#include "attention.h"

namespace te_backend::attention {

constexpr int kPanel = 64;
constexpr int kTile = 128;  // tokens are padded to a multiple of this

enum Slot { kQuery, kKey, kValue, kGrad };

__host__ __device__ inline int padded(int tokens) { return (tokens + kTile - 1) / kTile * kTile; }

// Where a byte goes in a tile whose lines have 64 or 128 bytes.
template <int kLine>
__device__ __forceinline__ unsigned swizzled(unsigned offset) {
  return offset ^ (offset >> 7 & (kLine / 16 - 1)) << 4;
}

// A thread holds scores for tokens 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16, and as an operand it
// supplies places 4t to 4t + 3. Columns and statistics are in that order, which saves shuffles.
__device__ __forceinline__ int token_at(int place) {
  return (place & ~15) | (place >> 1 & 6) | (place & 1) | (place & 2) << 2;
}
__device__ __forceinline__ int place_of(int token) {
  return (token & ~15) | (token & 6) << 1 | (token & 1) | (token & 8) >> 2;
}

// The lines of a panel of columns are ordered so that each thread's results are runs of 8 features.
__device__ __forceinline__ int feature_in(int line) {
  return (line & ~30) | (line & 6) << 2 | (line & 24) >> 2;
}

// A row's norm, not just each element, fits E4M3. That bounds the products of two rows. An Inf or
// a NaN spoils its whole group, so that no overflow goes unseen.
__device__ __forceinline__ float scale_for(float norm) {
  return norm < INFINITY ? power_of_two_scale(norm, false) : NAN;
}

__device__ __forceinline__ float scale_of(const Fp8Attention& problem, Slot slot, int group) {
  return scale_for(problem.norms.as<float>()[slot * problem.batch * problem.groups + group]);
}

__device__ __forceinline__ float unscale_of(const Fp8Attention& problem, Slot slot, int group) {
  const float scale = scale_of(problem, slot, group);
  return isnan(scale) ? scale : invert_power_of_two(scale);
}

// Backward multiplies the softmax's weights by 2 to this power before it rounds them.
__device__ __forceinline__ float weight_exponent(bool e5m2) { return e5m2 ? 15.f : 8.f; }

// A score's gradient is at most half the product of two norms, and half of that fits E5M2.
constexpr float kScoreGradScale = 0.5f;

// Takes a weight's scaled gradient to the factor that turns the scaled weight into its score's.
__device__ __forceinline__ float score_grad_factor(bool e5m2) {
  return kScoreGradScale * (e5m2 ? 0x1p-15f : 0x1p-8f);
}

// Of one panel of queries, by place.
struct alignas(16) Statistics {
  float exponents[kPanel];  // added to a score in base 2, each gives its scaled weight's exponent
  float offsets[kPanel];    // minus the weighted mean of the weights' gradients, times the factor
};

}  // namespace te_backend::attention
