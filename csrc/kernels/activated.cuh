// The Producer of an activation, plain or gated. It can also copy its input, for an FP8 cast.
#pragma once

#include "activation.cuh"
#include "tiles.cuh"

namespace te_backend {

static_assert(kTileThreads / 32 == kAmaxParts);

template <typename T, int kParts, bool kCopiesInput, bool kWeighted, bool kGates>
struct Activated : NumberedColumns {
  using Element = T;
  static constexpr int kOutputs = kCopiesInput ? 1 + kParts : 1, kRowsInFlight = 4;
  static constexpr int kResidentBlocks = kCopiesInput || kParts * sizeof(T) > 4 ? 2 : 3;
  using MeasuresInput = std::bool_constant<!kCopiesInput>;
  template <int N>
  struct Inputs {
    Vector<T, N> parts[kParts];  // the function's argument, then the factor that it gates
    float weight;
  };

  Nonlinearity nonlinearity;
  Gating<kGates> gating;
  const T *input, *bias;
  const float* weights;
  unsigned* tile_amax;
  int cols;

  Activated(Matrix shape, const ActivationCall& call)
      : nonlinearity(call.function),
        gating(call.gate),
        input(call.input.as<T>()),
        bias(call.bias.as<T>()),
        weights(call.weights.as<float>()),
        tile_amax(call.tile_amax.as<unsigned>()),
        cols(shape.cols) {}

  template <int N>
  __device__ Inputs<N> fetch(unsigned col, unsigned row) const {
    Inputs<N> in;
#pragma unroll
    for (int p = 0; p < kParts; ++p)
      in.parts[p] = load<N>(element(input, row, kParts * cols, p * cols + col));
    if constexpr (kWeighted) in.weight = weights[row];
    return in;
  }
  template <int N>
  __device__ float compute(unsigned col, const Inputs<N>& in,
                           Vector<T, N> (&results)[kOutputs]) const {
    Vector<T, N> parts[kParts];
#pragma unroll
    for (int p = 0; p < kParts; ++p) {
      parts[p] = with_bias(in.parts[p], kWeighted ? nullptr : bias, p * cols + col);
    }
    Floats<N> value, slope;
    nonlinearity.apply(gating.argument(widen(parts[0])), value, slope);
    if constexpr (kParts == 2) value = times(value, gating.factor(widen(parts[1])));
    if constexpr (kWeighted) value = times(value, in.weight);
    results[0] = narrow<T>(value);
#pragma unroll
    for (int o = 1; o < kOutputs; ++o) copy(&results[o], &parts[o - 1]);

    float amax = 0;
#pragma unroll
    for (const auto& part : parts) {
      if constexpr (N == kLane) {
        amax = larger(amax, amax_of(part));
      } else {
        amax = larger(amax, amax_of(widen(part)));
      }
    }
    return amax;
  }
  __device__ void store_amax(unsigned tile, unsigned warp, float amax) const {
    if (!tile_amax) return;
    const unsigned bits = __reduce_max_sync(kWholeWarp, __float_as_uint(amax));
    if (threadIdx.x % 32 == 0) *element(tile_amax, tile, kAmaxParts, warp) = bits;
  }
};

}  // namespace te_backend
