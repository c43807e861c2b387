// The cast of a stored matrix or of a stack of them, and the sum that finishes column sums.
#include "tiles.cuh"

namespace te_backend {
namespace {

template <typename T>
struct Copied : NumberedColumns {
  using Element = T;
  static constexpr int kOutputs = 1, kRowsInFlight = sizeof(T) == 2 ? 8 : 4, kResidentBlocks = 3;
  template <int N>
  using Inputs = Vector<T, N>;

  const T* input;
  int cols;

  template <int N>
  __device__ Inputs<N> fetch(unsigned col, unsigned row) const {
    return load<N>(element(input, row, cols, col));
  }
  template <int N>
  __device__ void compute(unsigned, const Inputs<N>& x, Vector<T, N> (&results)[1]) const {
    copy(results, &x);
  }
};

template <typename T>
struct Stacked : Copied<T> {
  const T* const* matrices;
  unsigned rows_each;

  template <int N>
  __device__ Vector<T, N> fetch(unsigned col, unsigned row) const {
    return load<N>(element(matrices[row / rows_each], row % rows_each, this->cols, col));
  }
};

constexpr int kSide = 32, kRowsAtOnce = 12;

template <typename T>
__global__ void __launch_bounds__(kSide* kSide, 2)
    sum_rows_kernel(const float* partial, int64_t rows, int cols, Groups groups, Address target,
                    bool accumulate) {
  wait_for_earlier_kernels();
  T* output = target.as<T>();
  if (groups.spans) {
    const Span span = group_span(groups, blockIdx.y);
    partial = element(partial, span.first_tile, cols, 0);
    rows = ceil_div(span.rows, kBlock);
    output = target.as<T*>()[blockIdx.y];
  }
  __shared__ float sums[kSide][kSide];
  const int col = blockIdx.x * kSide + threadIdx.x;
  const bool writes = threadIdx.y == 0 && col < cols;
  // The time goes in waiting for memory, so all loads that can be are under way at once.
  const T before = writes && accumulate ? output[col] : T{};
  float sum = 0;
  for (int64_t first = threadIdx.y; col < cols && first < rows; first += kRowsAtOnce * kSide) {
    float values[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int64_t row = first + i * kSide;
      values[i] = row < rows ? partial[row * cols + col] : 0;
    }
    for (const float value : values) sum += value;
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (!writes) return;
  for (int i = 1; i < kSide; ++i) sum += sums[i][threadIdx.x];
  output[col] = static_cast<T>(accumulate ? sum + static_cast<float>(before) : sum);
}

}  // namespace

void cast(DeviceStream stream, Matrix shape, Address input, OutputPointers pointers) {
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    produce(stream, shape, Copied<T>{{}, input.as<T>(), shape.cols},
            {Output(pointers, shape.rows, shape.cols)}, aligned(input));
  });
}

void cast_stack(DeviceStream stream, Matrix shape, Address table, bool whole,
                OutputPointers pointers) {
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const unsigned rows_each = shape.rows / pointers.groups.count;
    const Stacked<T> producer{{{}, nullptr, shape.cols}, table.as<const T*>(), rows_each};
    produce(stream, shape, producer, {Output(pointers, shape.rows, shape.cols)}, whole);
  });
}

void sum_rows(DeviceStream stream, Matrix shape, Address partial_sums, Groups groups,
              Address output, bool accumulate) {
  const DeviceGuard guard(stream.device);
  const dim3 grid(ceil_div(shape.cols, kSide), std::max(groups.count, 1));
  dispatch(shape.dtype, [&](auto zero) {
    launch(stream, sum_rows_kernel<decltype(zero)>, grid, dim3(kSide, kSide), 0,
           partial_sums.as<float>(), shape.rows, shape.cols, groups, output, accumulate);
  });
}

}  // namespace te_backend
