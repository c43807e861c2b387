// An activation, plain or gated, that can also keep an FP8 copy of its input for backward.
#include "activated.cuh"

namespace te_backend {

void activation_forward(DeviceStream stream, Matrix shape, ActivationCall call,
                        OutputPointers output, OutputPointers input_copy) {
  dispatch(shape.dtype, [&](auto zero) {
    dispatch(call.gated, [&](auto is_gated) {
      const auto run = [&](auto copies, auto weighted, auto acts) {
        using T = decltype(zero);
        constexpr int kParts = decltype(is_gated)::value ? 2 : 1;
        constexpr bool kGates = kParts == 2 && (decltype(acts)::value || decltype(copies)::value);
        using Producer =
            Activated<T, kParts, decltype(copies)::value, decltype(weighted)::value, kGates>;
        Outputs<Producer::kOutputs> outputs{Output(output, shape.rows, shape.cols)};
        for (int o = 1; o < Producer::kOutputs; ++o) {
          outputs.at[o] = Output(input_copy, shape.rows, kParts * shape.cols, o - 1, kParts);
        }
        produce(stream, shape, Producer(shape, call), outputs, aligned(call.input, call.bias));
      };
      dispatch(!is_plain(call.gate), [&](auto acts) {
        if (call.weights) return run(std::false_type{}, std::true_type{}, acts);
        dispatch(static_cast<bool>(input_copy.rowwise),
                 [&](auto copies) { run(copies, std::false_type{}, acts); });
      });
    });
  });
}

}  // namespace te_backend
