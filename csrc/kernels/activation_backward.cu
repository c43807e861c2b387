// An activation's input gradient, and its output once more for the next layer's weight gradient.
#include "activation.cuh"
#include "tiles.cuh"

namespace te_backend {
namespace {

// The activation's input as forward left it.
template <typename T>
struct PlainInput {
  template <int N>
  using Piece = Vector<T, N>;

  const T* data;
  unsigned cols;

  PlainInput(Address input, Address, int64_t, int cols) : data(input.as<T>()), cols(cols) {}
  template <int N>
  __device__ Piece<N> fetch(unsigned row, unsigned col) const {
    return load<N>(element(data, row, cols, col));
  }
  template <int N>
  __device__ static Floats<N> decode(const Piece<N>& piece) {
    return widen(piece);
  }
};

// Its copy in E4M3, with a scale for every 128 columns.
struct Fp8Input {
  template <int N>
  struct Piece {
    Vector<uint8_t, N> bytes;
    float scale_inv;
  };

  const uint8_t* data;
  const float* scales;
  unsigned padded_rows, padded_cols;

  Fp8Input(Address input, Address scales, int64_t rows, int cols)
      : data(input.as<uint8_t>()),
        scales(scales.as<float>()),
        padded_rows(round_up(rows, kFp8Padding)),
        padded_cols(round_up(cols, kFp8Padding)) {}
  template <int N>
  __device__ Piece<N> fetch(unsigned row, unsigned col) const {
    return {load<N>(element(data, row, padded_cols, col)),
            *element(scales, col / kBlock, padded_rows, row)};
  }
  template <int N>
  __device__ static Floats<N> decode(const Piece<N>& piece) {
    return dequantize_e4m3(piece.bytes, piece.scale_inv);
  }
};

template <typename T, int kParts, typename Input, bool kWeighted, bool kGates>
struct ActivationGradient : NumberedColumns {
  using Element = T;
  static constexpr int kOutputs = 1 + kParts, kRowsInFlight = sizeof(T) == 2 ? 4 : 2;
  static constexpr int kResidentBlocks = kParts == 1 ? 3 : 2;  // as many as fit in shared memory
  using SumsRows = std::bool_constant<kWeighted>;
  template <int N>
  struct Inputs {
    Vector<T, N> grad;
    typename Input::template Piece<N> parts[kParts];
    float weight;
  };

  Nonlinearity nonlinearity;
  Gating<kGates> gating;
  const T* grad_output;
  Input input;
  const float* weights;
  float* weight_sums;
  unsigned rows;
  int cols;

  template <int N>
  __device__ Inputs<N> fetch(unsigned col, unsigned row) const {
    Inputs<N> in;
    in.grad = load<N>(element(grad_output, row, cols, col));
#pragma unroll
    for (int p = 0; p < kParts; ++p) in.parts[p] = input.template fetch<N>(row, p * cols + col);
    if constexpr (kWeighted) in.weight = weights[row];
    return in;
  }
  // The results are the activation's output, then the gradient of each part of its input.
  // It returns these columns' share of the weight's gradient.
  template <int N>
  __device__ float compute(unsigned, const Inputs<N>& in, Vector<T, N> (&results)[kOutputs]) const {
    const Floats<N> unweighted = widen(in.grad);
    const Floats<N> grad = kWeighted ? times(unweighted, in.weight) : unweighted;
    Floats<N> value, slope;
    const Floats<N> argument = Input::decode(in.parts[0]);
    nonlinearity.apply(gating.argument(argument), value, slope);
    slope = times(slope, grad);
    if constexpr (kParts == 2) {
      const Floats<N> second = Input::decode(in.parts[1]), factor = gating.factor(second);
      Floats<N> grad_factor = times(value, grad);
      slope = times(slope, factor);
      gating.stop_clamped(argument, slope, second, grad_factor);
      results[2] = narrow<T>(grad_factor);
      value = times(value, factor);
    }
    results[0] = narrow<T>(kWeighted ? times(value, in.weight) : value);
    results[1] = narrow<T>(slope);
    float share = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) share = fmaf(value.at[i], unweighted.at[i], share);
    return share;
  }
  __device__ void store_row_sum(unsigned tile_col, unsigned row, float sum) const {
    *element(weight_sums, tile_col, rows, row) = sum;
  }
};

}  // namespace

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
