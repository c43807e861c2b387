// The cast of a stored matrix, and the sum that finishes column sums.
#include "tiles.cuh"

namespace te_backend {
namespace {

template <typename T>
struct Stored : NumberedColumns {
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

constexpr int kSide = 32;

template <typename T>
__global__ void __launch_bounds__(kSide* kSide)
    sum_rows_kernel(const float* partial, int64_t rows, int cols, T* output, bool accumulate) {
  wait_for_earlier_kernels();
  __shared__ float sums[kSide][kSide];
  const int col = blockIdx.x * kSide + threadIdx.x;
  float sum = 0;
  if (col < cols) {
#pragma unroll 4
    for (int64_t row = threadIdx.y; row < rows; row += kSide) sum += partial[row * cols + col];
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || col >= cols) return;
  for (int i = 1; i < kSide; ++i) sum += sums[i][threadIdx.x];
  output[col] = static_cast<T>(accumulate ? sum + static_cast<float>(output[col]) : sum);
}

}  // namespace

void cast(Queue queue, Matrix shape, Address input, Sink sink) {
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    produce(queue, shape, Stored<T>{{}, input.as<T>(), shape.cols},
            {Output(sink, shape.rows, shape.cols)}, aligned(input));
  });
}

void sum_rows(Queue queue, Matrix shape, Address partial_sums, Address output, bool accumulate) {
  const DeviceGuard guard(queue.device);
  dispatch(shape.dtype, [&](auto zero) {
    launch(queue, sum_rows_kernel<decltype(zero)>, ceil_div(shape.cols, kSide), dim3(kSide, kSide),
           0, partial_sums.as<float>(), shape.rows, shape.cols, output.as<decltype(zero)>(),
           accumulate);
  });
}

}  // namespace te_backend
