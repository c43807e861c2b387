// The delayed-scaling update of any number of tensors, one block for each.
#include "api.h"
#include "fp8.cuh"

namespace te_backend {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    update_scales_kernel(int length, float* recorded, float* histories, float* expected,
                         float headroom, bool most_recent) {
  wait_for_earlier_kernels();
  __shared__ unsigned window_amax;
  const float amax = recorded[blockIdx.x];
  if (threadIdx.x == 0) window_amax = 0;
  __syncthreads();
  if (threadIdx.x == 0) recorded[blockIdx.x] = 0;
  // A step that skipped this tensor, or saw an Inf or NaN in it, leaves no trace.
  if (!usable(amax)) return;

  // The newest entry comes first. Shifting from the far end never overwrites an unread one.
  float* history = histories + int64_t{blockIdx.x} * length;
  float largest = 0;
  for (int start = (length - 1) / kThreads * kThreads; start >= 0; start -= kThreads) {
    const int i = start + threadIdx.x;
    const float entry = i == 0 ? amax : i < length ? history[i - 1] : 0;
    __syncthreads();
    if (i < length) history[i] = entry;
    largest = fmaxf(largest, entry);
  }
  atomicMax(&window_amax, __float_as_uint(largest));
  __syncthreads();
  if (threadIdx.x == 0) {
    expected[blockIdx.x] = (most_recent ? amax : __uint_as_float(window_amax)) * headroom;
  }
}

}  // namespace

void update_scales(DeviceStream stream, int slots, int history_length, Address recorded,
                   Address history, Address expected, float headroom, bool most_recent) {
  const DeviceGuard guard(stream.device);
  launch(stream, update_scales_kernel, slots, kThreads, 0, history_length, recorded.as<float>(),
         history.as<float>(), expected.as<float>(), headroom, most_recent);
}

}  // namespace te_backend
