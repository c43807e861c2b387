// The two passes over attention's output that sinks add. A row is one head of one token.
#include "api.h"
#include "vector.cuh"

namespace te_backend {
namespace {

constexpr int kThreads = 256, kThreadsPerRow = 8, kRowsPerBlock = kThreads / kThreadsPerRow;

__device__ __forceinline__ int64_t own_row() {
  return int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kThreadsPerRow;
}

__device__ __forceinline__ int first_col() { return threadIdx.x % kThreadsPerRow * kLane; }

template <typename T>
__global__ void __launch_bounds__(kThreads)
    scale_rows_kernel(T* matrix, const float* factors, int64_t rows, int cols, bool whole) {
  wait_for_earlier_kernels();
  const int64_t row = own_row();
  if (row >= rows) return;
  const float factor = factors[row];
  for (int col = first_col(); col < cols; col += kThreadsPerRow * kLane) {
    T* const at = matrix + row * cols + col;
    const Floats<kLane> values = widen(load_up_to(at, cols - col, whole));
    store_up_to(at, narrow<T>(times(values, factor)), cols - col, whole);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    dot_rows_kernel(const T* grad, const T* output, int64_t rows, int cols, bool whole,
                    float* dots) {
  wait_for_earlier_kernels();
  const int64_t row = own_row();
  float sum = 0;
  // Threads past the last row stay for the shuffles.
  for (int col = first_col(); col < cols && row < rows; col += kThreadsPerRow * kLane) {
    const Floats<kLane> g = widen(load_up_to(grad + row * cols + col, cols - col, whole));
    const Floats<kLane> o = widen(load_up_to(output + row * cols + col, cols - col, whole));
#pragma unroll
    for (int i = 0; i < kLane; ++i) sum = o.at[i] == 0 ? sum : fmaf(g.at[i], o.at[i], sum);
  }
  sum = sum_across<kThreadsPerRow>(sum);
  if (row < rows && first_col() == 0) dots[row] = sum;
}

}  // namespace

void scale_rows(DeviceStream stream, Matrix shape, Address matrix, Address factors) {
  const DeviceGuard guard(stream.device);
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(stream, scale_rows_kernel<T>, ceil_div(shape.rows, kRowsPerBlock), kThreads, 0,
           matrix.as<T>(), factors.as<float>(), shape.rows, shape.cols,
           shape.cols % kLane == 0 && aligned(matrix));
  });
}

void dot_rows(DeviceStream stream, Matrix shape, Address grad, Address output, Address dots) {
  const DeviceGuard guard(stream.device);
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(stream, dot_rows_kernel<T>, ceil_div(shape.rows, kRowsPerBlock), kThreads, 0,
           grad.as<T>(), output.as<T>(), shape.rows, shape.cols,
           shape.cols % kLane == 0 && aligned(grad, output), dots.as<float>());
  });
}

}  // namespace te_backend
