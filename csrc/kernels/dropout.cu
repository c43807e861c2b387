// residual + dropout(input + bias), which without the two addends is also its own backward pass.
//
// The mask is never stored. Philox4x32-10 makes it from the seed and an element's place.
#include "tiles.cuh"

namespace te_backend {
namespace {

// 16 random bits for each of a lane's 8 elements.
__device__ __forceinline__ uint4 philox(unsigned lane, unsigned row, uint2 key) {
  uint4 state{lane, row, 0, 0};
#pragma unroll
  for (unsigned round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xd2511f53} * state.x, second = uint64_t{0xcd9e8d57} * state.z;
    state = {unsigned(second >> 32) ^ state.y ^ (key.x + round * 0x9e3779b9), unsigned(second),
             unsigned(first >> 32) ^ state.w ^ (key.y + round * 0xbb67ae85), unsigned(first)};
  }
  return state;
}

template <typename T>
struct DroppedOut {
  using Element = T;
  static constexpr int kOutputs = 1, kRowsInFlight = 2, kResidentBlocks = 4;

  template <int N>
  struct Column {
    Vector<T, N> bias;
    unsigned col;
    uint2 key;
  };
  template <int N>
  struct Inputs {
    Vector<T, N> x, residual;
    unsigned row;
  };

  const T *input, *bias, *residual;
  Dropout dropout;
  int cols;

  template <int N>
  __device__ Column<N> column(unsigned col) const {
    return {bias ? load<N>(bias + col) : Vector<T, N>{}, col, *dropout.seed.as<const uint2>()};
  }

  template <int N>
  __device__ Inputs<N> fetch(const Column<N>& at, unsigned row) const {
    Inputs<N> in{load<N>(element(input, row, cols, at.col)), {}, row};
    if (residual) in.residual = load<N>(element(residual, row, cols, at.col));
    return in;
  }

  template <int N>
  __device__ void compute(const Column<N>& at, const Inputs<N>& in,
                          Vector<T, N> (&results)[1]) const {
    const uint4 bits = philox(at.col / kLane, in.row, at.key);
    const Floats<N> x = widen(in.x), offsets = widen(at.bias);
    Floats<N> sum = widen(in.residual);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const unsigned place = N == 1 ? at.col % kLane : i;
      const unsigned word = place < 2 ? bits.x : place < 4 ? bits.y : place < 6 ? bits.z : bits.w;
      const bool keeps = (place % 2 ? word >> 16 : word & 0xffff) >= dropout.threshold;
      // A product, unlike a choice, lets an Inf or a NaN be noticed.
      sum.at[i] = fmaf(x.at[i] + offsets.at[i], keeps ? dropout.scale : 0.f, sum.at[i]);
    }
    results[0] = narrow<T>(sum);
  }
};

}  // namespace

void bias_dropout_add(DeviceStream stream, Matrix shape, Address input, Address bias,
                      Address residual, Dropout dropout, OutputPointers pointers) {
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const DroppedOut<T> producer{input.as<T>(), bias.as<T>(), residual.as<T>(), dropout,
                                 shape.cols};
    produce(stream, shape, producer, {Output(pointers, shape.rows, shape.cols)},
            aligned(input, bias, residual));
  });
}

}  // namespace te_backend
