// The exact amax of an activation's input gradient, from little more than its output gradient.
//
// Each element of the result is an output gradient times a factor that the input's amax bounds. So
// the input is read only where that product could exceed the largest value found so far.
#include "activation_gradient.cuh"

namespace te_backend {
namespace {

constexpr int kRowsPerThread = kBlock / kRowStep;
// Blocks start in this many places at once, so that every group soon has a maximum to compare with.
constexpr unsigned kFronts = 32;

// At least the largest factor between a gradient of the output and one of the input.
template <int kParts>
__device__ float largest_factor(Activation function, Gate gate, float input_amax) {
  // SiLU and the GELUs have slopes below 1.13, and never enlarge a value. The rest is for rounding.
  const float slope = function == Activation::kSquaredRelu ? 2.04f * input_amax : 1.15f;
  const float factor = kParts == 2 ? input_amax + fabsf(gate.offset) : 1;
  return input_amax < 0x1p30f ? slope * factor : NAN;  // A larger one can overflow on the way.
}

template <typename T, int kParts, bool kWeighted>
using Gradient = ActivationGradient<T, kParts, PlainInput<T>, kWeighted, kParts == 2>;

template <typename T, int kParts, bool kWeighted>
__global__ void __launch_bounds__(kTileThreads, 4)
    gradient_amax_kernel(const __grid_constant__ Gradient<T, kParts, kWeighted> producer,
                         const __grid_constant__ Output out, const float* tile_amax) {
  wait_for_earlier_kernels();
  const unsigned turn = blockIdx.x / out.tile_cols, tile_col = blockIdx.x % out.tile_cols;
  const unsigned tile_row = turn % kFronts * ceil_div(out.tile_rows, kFronts) + turn / kFronts;
  if (tile_row >= out.tile_rows) return;
  const Place place = Place::of(out, tile_row);
  if (place.live_end == tile_row * kBlock) return;

  // Threads past the edge repeat elements of the same tile, which changes no maximum.
  const unsigned col =
      min(tile_col * kBlock + threadIdx.x % kLanesPerRow * kLane, out.cols - kLane);
  const auto row_of = [&](int i) {
    const unsigned row = tile_row * kBlock + threadIdx.x / kLanesPerRow + i * kRowStep;
    return min(row, place.live_end - 1) + place.shift;
  };
  Vector<T, kLane> grads[kRowsPerThread];
  float weights[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    grads[i] = load<kLane>(element(producer.grad_output, row_of(i), out.cols, col));
    weights[i] = kWeighted ? fabsf(producer.weights[row_of(i)]) : 1;
  }
  const float input_amax = amax_across<kAmaxParts>(*element(
      tile_amax, tile_row * out.tile_cols + tile_col, kAmaxParts, threadIdx.x % kAmaxParts));
  const float factor =
      largest_factor<kParts>(producer.nonlinearity.function, producer.gating, input_amax);
  unsigned* const amax = out.measured_amax.as<unsigned>() + place.group;
  const unsigned known = __ldcg(amax);

  unsigned candidates = 0;
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    // Written so that a NaN is a candidate.
    if (!(amax_of(grads[i]) * weights[i] * factor <= __uint_as_float(known))) candidates |= 1 << i;
  }
  float found = 0;
  for (; candidates; candidates &= candidates - 1) {
    const unsigned row = row_of(__ffs(candidates) - 1);
    Vector<T, kLane> results[1 + kParts];
    producer.template compute<kLane>(col, producer.template fetch<kLane>(col, row), results);
#pragma unroll
    for (int p = 0; p < kParts; ++p) found = larger(found, amax_of(results[1 + p]));
  }
  // Magnitudes order like their bit patterns, with NaN above all.
  const unsigned bits = __reduce_max_sync(kWholeWarp, __float_as_uint(found));
  if (threadIdx.x % 32 == 0 && bits > known) atomicMax(amax, bits);
}

}  // namespace

void measure_activation_gradient(DeviceStream stream, Matrix shape, const ActivationCall& call,
                                 Address grad_output, const Output& grad_input) {
  const DeviceGuard guard(stream.device);
  clear_measured_amax(stream, grad_input);
  const unsigned blocks = round_up(grad_input.tile_rows, kFronts) * grad_input.tile_cols;
  dispatch(shape.dtype, [&](auto zero) {
    dispatch(call.gated, [&](auto gated) {
      dispatch(static_cast<bool>(call.weights), [&](auto weighted) {
        using T = decltype(zero);
        constexpr int kParts = decltype(gated)::value ? 2 : 1;
        constexpr bool kWeighted = decltype(weighted)::value;
        launch(stream, gradient_amax_kernel<T, kParts, kWeighted>, blocks, kTileThreads, 0,
               Gradient<T, kParts, kWeighted>(shape, call, grad_output, {}), grad_input,
               call.tile_amax.as<float>());
      });
    });
  });
}

}  // namespace te_backend
