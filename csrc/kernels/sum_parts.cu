// The sum that ends a reduce-scatter, in a fixed order and rounded once.
#include "api.h"
#include "vector.cuh"

namespace te_backend {
namespace {

constexpr int kThreads = 256;

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    sum_parts_kernel(const T* own, const T* others, int count, uint64_t part_stride, uint64_t size,
                     unsigned cols, T* output, unsigned output_stride) {
  wait_for_earlier_kernels();
  const uint64_t at = (uint64_t{blockIdx.x} * kThreads + threadIdx.x) * N;
  if (at >= size) return;
  Floats<N> sum = widen(load<N>(own + at));
#pragma unroll 4
  for (int part = 0; part < count; ++part) {
    const Floats<N> values = widen(load<N>(others + part * part_stride + at));
#pragma unroll
    for (int i = 0; i < N; ++i) sum.at[i] += values.at[i];
  }
  store(element(output, at / cols, output_stride, at % cols), narrow<T>(sum));
}

}  // namespace

void sum_parts(DeviceStream stream, Matrix shape, Address own, Address others, int count,
               int64_t part_stride, Address output, int output_stride) {
  const DeviceGuard guard(stream.device);
  const bool whole =
      (shape.cols | part_stride | output_stride) % kLane == 0 && aligned(own, others, output);
  const int64_t size = shape.rows * shape.cols;
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(stream, whole ? sum_parts_kernel<T, kLane> : sum_parts_kernel<T, 1>,
           ceil_div(size, kThreads * (whole ? kLane : 1)), kThreads, 0, own.as<T>(), others.as<T>(),
           count, part_stride, size, shape.cols, output.as<T>(), output_stride);
  });
}

}  // namespace te_backend
