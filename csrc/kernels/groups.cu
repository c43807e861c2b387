// Turns counts into spans, and gathers the addresses of each group's tensors, or its vectors.
#include "groups.cuh"

namespace te_backend {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    plan_kernel(const int64_t* counts, int rows, Groups groups, volatile int64_t* report) {
  wait_for_earlier_kernels();
  __shared__ int64_t asked[kMostGroups];
  __shared__ Span spans[kMostGroups + 1];
  const int count = groups.count;
  for (int group = threadIdx.x; group < count; group += kThreads) asked[group] = counts[group];
  __syncthreads();

  if (threadIdx.x == 0) {
    int group = 0, row = 0, tile = 0;
    for (; group < count && 0 <= asked[group] && asked[group] <= rows - row; ++group) {
      spans[group] = {group, row, static_cast<int>(asked[group]), tile};
      row += asked[group];
      tile += ceil_div(asked[group], kBlock);
    }
    spans[count] = {kSpare, row, rows - row, tile};
    *tile_counter(groups) = 0;
    if (group < count) {
      report[1] = group, report[2] = asked[group], report[3] = rows - row;
      __threadfence_system();
      report[0] = 1;
      for (group = 0; group < count; ++group) spans[group] = {group, 0, 0, 0};
      spans[count] = {kRefused, 0, rows, 0};
    }
  }
  __syncthreads();

  Span* const table = groups.spans.as<Span>();
  for (int group = threadIdx.x / 32; group <= count; group += kThreads / 32) {
    const Span span = spans[group];
    if (group < count && threadIdx.x % 32 == 0) table[group] = span;
    const int end = group < count ? spans[group + 1].first_tile : groups.tiles;
    for (int tile = span.first_tile + threadIdx.x % 32; tile < end; tile += 32) {
      const int done = min((tile - span.first_tile) * kBlock, span.rows);
      table[count + tile] = {span.group, span.first_row + done, min(span.rows - done, kBlock),
                             span.first_tile};
    }
  }
}

__global__ void upload_kernel(const __grid_constant__ Addresses addresses, Address* table) {
  wait_for_earlier_kernels();
  table[threadIdx.x] = addresses.at[threadIdx.x];
}

// A block takes one vector.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    stack_kernel(const __grid_constant__ Addresses vectors, int size, T* stack) {
  wait_for_earlier_kernels();
  const T* vector = vectors.at[blockIdx.x].as<T>();
#pragma unroll 4
  for (int i = threadIdx.x; i < size; i += kThreads)
    *element(stack, blockIdx.x, size, i) = vector[i];
}

}  // namespace

void plan_groups(DeviceStream stream, Address counts, int rows, Groups groups, Address report) {
  const DeviceGuard guard(stream.device);
  launch(stream, plan_kernel, 1, kThreads, 0, counts.as<int64_t>(), rows, groups,
         report.as<int64_t>());
}

void upload_addresses(DeviceStream stream, const std::vector<Address>& addresses, Address table) {
  const DeviceGuard guard(stream.device);
  launch(stream, upload_kernel, 1, addresses.size(), 0, Addresses(addresses), table.as<Address>());
}

void stack_vectors(DeviceStream stream, DType dtype, const std::vector<Address>& vectors, int size,
                   Address stack) {
  const DeviceGuard guard(stream.device);
  dispatch(dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(stream, stack_kernel<T>, vectors.size(), kThreads, 0, Addresses(vectors), size,
           stack.as<T>());
  });
}

}  // namespace te_backend
