// An activation's input gradient, and its output once more for the next layer's weight gradient.
#include "activation_gradient.cuh"

namespace te_backend {

void activation_backward(DeviceStream stream, Matrix shape, ActivationCall call,
                         Address grad_output, Address weight_sums, OutputPointers grad_input,
                         OutputPointers output) {
  const bool whole = aligned(grad_output, call.input, call.bias) && shape.cols % kLane == 0;
  if (call.tile_amax && whole && grad_input.measure &&
      grad_input.granularity == Granularity::kTensor) {
    const Output measured(grad_input, shape.rows, shape.cols);
    measure_activation_gradient(stream, shape, call, grad_output, measured);
    grad_input.measure = false;
  }
  const auto run = [&](auto zero, auto is_gated, auto is_fp8, auto weighted, auto acts) {
    using T = decltype(zero);
    using Input = std::conditional_t<decltype(is_fp8)::value, Fp8Input, PlainInput<T>>;
    constexpr int kParts = decltype(is_gated)::value ? 2 : 1;
    constexpr bool kGates = kParts == 2 && (decltype(acts)::value || decltype(is_fp8)::value);
    using Producer = ActivationGradient<T, kParts, Input, decltype(weighted)::value, kGates>;
    produce(stream, shape, Producer(shape, call, grad_output, weight_sums),
            Producer::outputs(shape, grad_input, output), whole);
  };
  dispatch(shape.dtype, [&](auto zero) {
    dispatch(call.gated, [&](auto is_gated) {
      dispatch(static_cast<bool>(call.input_scales), [&](auto is_fp8) {
        dispatch(static_cast<bool>(call.weights), [&](auto weighted) {
          dispatch(!is_plain(call.gate),
                   [&](auto acts) { run(zero, is_gated, is_fp8, weighted, acts); });
        });
      });
    });
  });
}

}  // namespace te_backend
