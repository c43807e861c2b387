// Adds to each row its expert's bias times the row's weight, and finds the gradients of both.
#include "tiles.cuh"

namespace te_backend {
namespace {

// A tile lies in one group, so each thread reads its part of the bias once.
template <typename T>
struct WithBias {
  using Element = T;
  using ReadsGroup = std::true_type;
  static constexpr int kRowsInFlight = 4, kResidentBlocks = 3;
  template <int N>
  struct Column {
    unsigned number;
    Vector<T, N> bias;
  };
  template <int N>
  struct Inputs {
    Vector<T, N> values;
    float weight;
  };

  const T* source;
  const int* token_of_row;  // null where `source` holds the rows themselves
  const T* biases;
  const float* weights;
  int cols;

  template <int N>
  __device__ Column<N> column(unsigned col, unsigned group) const {
    return {col, load<N>(element(biases, group, cols, col))};
  }
  template <int N>
  __device__ Inputs<N> fetch(const Column<N>& column, unsigned row) const {
    const unsigned from = token_of_row ? token_of_row[row] : row;
    return {load<N>(element(source, from, cols, column.number)), weights[row]};
  }
};

template <typename T>
struct BiasedRows : WithBias<T> {
  static constexpr int kOutputs = 1;

  template <int N, typename Column, typename Inputs>
  __device__ void compute(const Column& column, const Inputs& in,
                          Vector<T, N> (&results)[kOutputs]) const {
    results[0] = add_scaled(in.values, column.bias, in.weight);
  }
};

template <typename T>
struct BiasGradient : WithBias<T> {
  static constexpr int kOutputs = 2;
  using RepeatsRows = std::true_type;
  using SumsRows = std::true_type;

  float* weight_sums;
  unsigned rows;

  // The results are the row's gradient, and its term of the bias's gradient.
  // It returns these columns' share of the weight's gradient.
  template <int N, typename Column, typename Inputs>
  __device__ float compute(const Column& column, const Inputs& in,
                           Vector<T, N> (&results)[kOutputs]) const {
    const Floats<N> grad = widen(in.values), bias = widen(column.bias);
    copy(&results[0], &in.values);
    results[1] = narrow<T>(times(grad, in.weight));
    float share = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) share = fmaf(grad.at[i], bias.at[i], share);
    return share;
  }
  __device__ void store_row_sum(unsigned tile_col, unsigned row, float sum) const {
    *element(weight_sums, tile_col, rows, row) = sum;
  }
};

template <typename T>
WithBias<T> with_bias(Matrix shape, Address source, Address token_of_row, RowBiases biases) {
  return {source.as<T>(), token_of_row.as<int>(), biases.values.as<T>(), biases.weights.as<float>(),
          shape.cols};
}

}  // namespace

void add_biases(DeviceStream stream, Matrix shape, Address rows, RowBiases biases,
                OutputPointers pointers) {
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const BiasedRows<T> producer{with_bias<T>(shape, rows, {}, biases)};
    produce(stream, shape, producer, {Output(pointers, shape.rows, shape.cols)},
            aligned(rows, biases.values));
  });
}

void biases_backward(DeviceStream stream, Matrix shape, Address grad, Address token_of_row,
                     RowBiases biases, Address weight_sums, OutputPointers grad_rows,
                     OutputPointers bias_terms) {
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const BiasGradient<T> producer{with_bias<T>(shape, grad, token_of_row, biases),
                                   weight_sums.as<float>(), static_cast<unsigned>(shape.rows)};
    const Outputs<2> outputs{Output(grad_rows, shape.rows, shape.cols),
                             Output(bias_terms, shape.rows, shape.cols)};
    produce(stream, shape, producer, outputs, aligned(grad, biases.values));
  });
}

}  // namespace te_backend
