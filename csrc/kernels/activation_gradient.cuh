// The Producer of an activation's input gradient, and of its output once more.
#pragma once

#include "activation.cuh"
#include "tiles.cuh"

namespace te_backend {

// The activation's input as forward left it.
template <typename T>
struct PlainInput {
  template <int N>
  using Piece = Vector<T, N>;

  const T *data, *bias;
  unsigned cols;

  PlainInput(const ActivationCall& call, int64_t, int cols)
      : data(call.input.as<T>()), bias(call.bias.as<T>()), cols(cols) {}
  template <int N>
  __device__ Piece<N> fetch(unsigned row, unsigned col) const {
    return load<N>(element(data, row, cols, col));
  }
  template <bool kMayAddBias, int N>
  __device__ Floats<N> decode(const Piece<N>& piece, unsigned col) const {
    return widen(with_bias(piece, kMayAddBias ? bias : nullptr, col));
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

  Fp8Input(const ActivationCall& call, int64_t rows, int cols)
      : data(call.input.as<uint8_t>()),
        scales(call.input_scales.as<float>()),
        padded_rows(round_up(rows, kFp8Padding)),
        padded_cols(round_up(cols, kFp8Padding)) {}
  template <int N>
  __device__ Piece<N> fetch(unsigned row, unsigned col) const {
    return {load<N>(element(data, row, padded_cols, col)),
            *element(scales, col / kBlock, padded_rows, row)};
  }
  template <bool, int N>
  __device__ static Floats<N> decode(const Piece<N>& piece, unsigned) {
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

  ActivationGradient(Matrix shape, const ActivationCall& call, Address grad_output,
                     Address weight_sums)
      : nonlinearity(call.function),
        gating(call.gate),
        grad_output(grad_output.as<T>()),
        input(call, shape.rows, kParts * shape.cols),
        weights(call.weights.as<float>()),
        weight_sums(weight_sums.as<float>()),
        rows(shape.rows),
        cols(shape.cols) {}

  static Outputs<kOutputs> outputs(Matrix shape, OutputPointers grad_input, OutputPointers output) {
    Outputs<kOutputs> all{Output(output, shape.rows, shape.cols)};
    for (int p = 0; p < kParts; ++p) {
      all.at[1 + p] = Output(grad_input, shape.rows, kParts * shape.cols, p, kParts);
    }
    return all;
  }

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
  __device__ float compute(unsigned col, const Inputs<N>& in,
                           Vector<T, N> (&results)[kOutputs]) const {
    const Floats<N> unweighted = widen(in.grad);
    const Floats<N> grad = kWeighted ? times(unweighted, in.weight) : unweighted;
    Floats<N> value, slope;
    const Floats<N> argument = input.template decode<!kWeighted>(in.parts[0], col);
    nonlinearity.apply(gating.argument(argument), value, slope);
    slope = times(slope, grad);
    if constexpr (kParts == 2) {
      const Floats<N> second = input.template decode<!kWeighted>(in.parts[1], cols + col);
      const Floats<N> factor = gating.factor(second);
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

// Fills `grad_input.measured_amax`, from `call.tile_amax`. All rows are 16-byte aligned.
void measure_activation_gradient(DeviceStream stream, Matrix shape, const ActivationCall& call,
                                 Address grad_output, const Output& grad_input);

}  // namespace te_backend
