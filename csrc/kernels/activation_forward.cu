// An activation, plain or gated, that can also keep an FP8 copy of its input for backward.
#include "activation.cuh"
#include "tiles.cuh"

namespace te_backend {
namespace {

template <typename T, int kParts, bool kCopiesInput, bool kWeighted, bool kGates>
struct Activated : NumberedColumns {
  using Element = T;
  static constexpr int kOutputs = kCopiesInput ? 1 + kParts : 1, kRowsInFlight = 4;
  static constexpr int kResidentBlocks = kCopiesInput ? 2 : 3;
  template <int N>
  struct Inputs {
    Vector<T, N> parts[kParts];  // the function's argument, then the factor that it gates
    float weight;
  };

  Nonlinearity nonlinearity;
  Gating<kGates> gating;
  const T* input;
  const float* weights;
  int cols;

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
  __device__ void compute(unsigned, const Inputs<N>& in, Vector<T, N> (&results)[kOutputs]) const {
    Floats<N> value, slope;
    nonlinearity.apply(gating.argument(widen(in.parts[0])), value, slope);
    if constexpr (kParts == 2) value = times(value, gating.factor(widen(in.parts[1])));
    if constexpr (kWeighted) value = times(value, in.weight);
    results[0] = narrow<T>(value);
#pragma unroll
    for (int o = 1; o < kOutputs; ++o) copy(&results[o], &in.parts[o - 1]);
  }
};

}  // namespace

void activation_forward(DeviceStream stream, Matrix shape, Activation function, bool gated,
                        Gate gate, Address input, Address weights, OutputPointers output,
                        OutputPointers input_copy) {
  dispatch(shape.dtype, [&](auto zero) {
    dispatch(gated, [&](auto is_gated) {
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
        const Producer producer{{},
                                Nonlinearity(function),
                                Gating<kGates>(gate),
                                input.as<T>(),
                                weights.as<float>(),
                                shape.cols};
        produce(stream, shape, producer, outputs, aligned(input));
      };
      dispatch(!is_plain(gate), [&](auto acts) {
        if (weights) return run(std::false_type{}, std::true_type{}, acts);
        dispatch(static_cast<bool>(input_copy.rowwise),
                 [&](auto copies) { run(copies, std::false_type{}, acts); });
      });
    });
  });
}

}  // namespace te_backend
