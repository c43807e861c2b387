// An activation's input gradient, and its output once more for the next layer's weight gradient.
#include "activation_gradient.cuh"

namespace te_backend {

void activation_backward(DeviceStream stream, Matrix shape, Activation function, bool gated,
                         Gate gate, Address grad_output, Address input, Address input_scales,
                         Address weights, Address weight_sums, OutputPointers grad_input,
                         OutputPointers output) {
  const auto run = [&](auto zero, auto is_gated, auto is_fp8, auto weighted, auto acts) {
    using T = decltype(zero);
    using Input = std::conditional_t<decltype(is_fp8)::value, Fp8Input, PlainInput<T>>;
    constexpr int kParts = decltype(is_gated)::value ? 2 : 1;
    constexpr bool kGates = kParts == 2 && (decltype(acts)::value || decltype(is_fp8)::value);
    const int input_cols = kParts * shape.cols;
    Outputs<1 + kParts> outputs{Output(output, shape.rows, shape.cols)};
    for (int p = 0; p < kParts; ++p) {
      outputs.at[1 + p] = Output(grad_input, shape.rows, input_cols, p, kParts);
    }
    const ActivationGradient<T, kParts, Input, decltype(weighted)::value, kGates> producer{
        {},
        Nonlinearity(function),
        Gating<kGates>(gate),
        grad_output.as<T>(),
        Input(input, input_scales, shape.rows, input_cols),
        weights.as<float>(),
        weight_sums.as<float>(),
        static_cast<unsigned>(shape.rows),
        shape.cols};
    produce(stream, shape, producer, outputs, aligned(grad_output, input));
  };
  dispatch(shape.dtype, [&](auto zero) {
    dispatch(gated, [&](auto is_gated) {
      dispatch(static_cast<bool>(input_scales), [&](auto is_fp8) {
        dispatch(static_cast<bool>(weights), [&](auto weighted) {
          dispatch(!is_plain(gate),
                   [&](auto acts) { run(zero, is_gated, is_fp8, weighted, acts); });
        });
      });
    });
  });
}

}  // namespace te_backend
