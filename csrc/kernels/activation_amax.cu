// The exact amax of a gated activation's input gradient, from little more than its output gradient.
//
// Each element of the result is an output gradient times a factor that the input bounds. So the
// input is read only where that product could exceed the largest value found so far.
#include "activation_gradient.cuh"

namespace te_backend {
namespace {

constexpr int kRowsPerThread = kBlock / kRowStep;
// SiLU and the GELUs have slopes below 1.13, and never enlarge a value. The rest is for rounding.
constexpr float kSteepest = 1.15f;

template <typename T>
using GatedGradient = ActivationGradient<T, 2, PlainInput<T>, false, true>;

template <typename T>
__global__ void __launch_bounds__(kTileThreads, 4)
    gated_gradient_amax_kernel(const __grid_constant__ GatedGradient<T> producer,
                               const float* tile_amax, unsigned* amax) {
  wait_for_earlier_kernels();
  const unsigned cols = producer.cols, tile_cols = (cols + kBlock - 1) / kBlock;
  const unsigned tile_row = blockIdx.x / tile_cols, tile_col = blockIdx.x % tile_cols;
  // Threads past the edge repeat elements of the same tile, which changes no maximum.
  const unsigned col = min(tile_col * kBlock + threadIdx.x % kLanesPerRow * kLane, cols - kLane);
  const auto row_of = [&](int i) {
    return min(tile_row * kBlock + threadIdx.x / kLanesPerRow + i * kRowStep, producer.rows - 1);
  };
  Vector<T, kLane> grads[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    grads[i] = load<kLane>(element(producer.grad_output, row_of(i), cols, col));
  }
  const float input_amax =
      *element(tile_amax, tile_row, (2 * cols + kBlock - 1) / kBlock, tile_col);
  const float factor = kSteepest * (input_amax + fabsf(producer.gating.offset));
  const unsigned known = __ldcg(amax);

  unsigned candidates = 0;
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    // Written so that a NaN is a candidate.
    if (!(amax_of(grads[i]) * factor <= __uint_as_float(known))) candidates |= 1 << i;
  }
  float found = 0;
  for (; candidates; candidates &= candidates - 1) {
    const unsigned row = row_of(__ffs(candidates) - 1);
    Vector<T, kLane> results[3];
    producer.template compute<kLane>(col, producer.template fetch<kLane>(col, row), results);
    found = larger(found, larger(amax_of(results[1]), amax_of(results[2])));
  }
  // Magnitudes order like their bit patterns, with NaN above all.
  const unsigned bits = __reduce_max_sync(kWholeWarp, __float_as_uint(found));
  if (threadIdx.x % 32 == 0 && bits > known) atomicMax(amax, bits);
}

}  // namespace

void gated_gradient_amax(DeviceStream stream, Matrix shape, Activation function, Gate gate,
                         Address grad_output, Address input, Address tile_amax, Address amax) {
  const DeviceGuard guard(stream.device);
  check(cudaMemsetAsync(amax.as<float>(), 0, sizeof(float), stream.get()));
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const GatedGradient<T> producer{{},
                                    Nonlinearity(function),
                                    Gating<true>(gate),
                                    grad_output.as<T>(),
                                    PlainInput<T>(input, {}, shape.rows, 2 * shape.cols),
                                    nullptr,
                                    nullptr,
                                    static_cast<unsigned>(shape.rows),
                                    shape.cols};
    const unsigned tiles = ceil_div(shape.rows, kBlock) * ceil_div(shape.cols, kBlock);
    launch(stream, gated_gradient_amax_kernel<T>, tiles, kTileThreads, 0, producer,
           tile_amax.as<float>(), amax.as<unsigned>());
  });
}

}  // namespace te_backend
