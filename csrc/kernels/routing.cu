// Gives each token's choices of experts a row: by expert, and within an expert by token.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "api.h"
#include "launch.cuh"
#include "vector.cuh"

namespace te_backend {
namespace {

// In both kernels a block takes one expert.
constexpr int kThreads = kMostGroups;

__global__ void __launch_bounds__(kThreads)
    count_kernel(const bool* chosen, int tokens, int64_t* counts) {
  wait_for_earlier_kernels();
  using Reduce = cub::BlockReduce<int, kThreads>;
  __shared__ Reduce::TempStorage storage;
  int count = 0;
  for (int token = threadIdx.x; token < tokens; token += kThreads) {
    count += *element(chosen, token, gridDim.x, blockIdx.x);
  }
  count = Reduce(storage).Sum(count);
  if (threadIdx.x == 0) counts[blockIdx.x] = count;
}

__global__ void __launch_bounds__(kThreads)
    place_kernel(const bool* chosen, int tokens, const int64_t* counts, int rows, int* token_of_row,
                 int* row_of_choice, int64_t* choice_of_row) {
  wait_for_earlier_kernels();
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ int64_t first_row;
  const int expert = blockIdx.x, experts = gridDim.x;
  int64_t before, used;
  Scan(storage).ExclusiveSum(threadIdx.x < experts ? counts[threadIdx.x] : 0, before, used);
  if (threadIdx.x == expert) first_row = before;
  __syncthreads();

  int64_t next_row = first_row;
  for (int first = 0; first < tokens; first += kThreads) {
    const int token = first + threadIdx.x;
    const bool wanted = token < tokens && *element(chosen, token, experts, expert);
    int64_t takers;
    Scan(storage).ExclusiveSum(int64_t{wanted}, before, takers);
    const int64_t row = next_row + before;
    const bool placed = wanted && row < rows;
    if (token < tokens) *element(row_of_choice, token, experts, expert) = placed ? row : -1;
    if (placed) token_of_row[row] = token, choice_of_row[row] = int64_t{expert} * tokens + token;
    next_row += takers;
    __syncthreads();
  }
  for (int64_t row = used + expert * kThreads + threadIdx.x; row < rows;
       row += experts * kThreads) {
    token_of_row[row] = tokens - 1, choice_of_row[row] = int64_t{experts} * tokens - 1;
  }
}

__global__ void __launch_bounds__(kThreads)
    spread_kernel(const float* per_row, int rows, const int* row_of_choice, int64_t choices,
                  float* per_choice) {
  wait_for_earlier_kernels();
  const int64_t choice = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (choice >= choices) return;
  const int row = row_of_choice[choice];
  per_choice[choice] = 0 <= row && row < rows ? per_row[row] : 0;
}

}  // namespace

void route(DeviceStream stream, Address chosen, int tokens, int experts, int rows,
           Address token_of_row, Address row_of_choice, Address choice_of_row, Address counts) {
  const DeviceGuard guard(stream.device);
  launch(stream, count_kernel, experts, kThreads, 0, chosen.as<bool>(), tokens,
         counts.as<int64_t>());
  launch(stream, place_kernel, experts, kThreads, 0, chosen.as<bool>(), tokens,
         counts.as<int64_t>(), rows, token_of_row.as<int>(), row_of_choice.as<int>(),
         choice_of_row.as<int64_t>());
}

void spread_over_choices(DeviceStream stream, Address per_row, int rows, Address row_of_choice,
                         int64_t choices, Address per_choice) {
  const DeviceGuard guard(stream.device);
  launch(stream, spread_kernel, ceil_div(choices, kThreads), kThreads, 0, per_row.as<float>(), rows,
         row_of_choice.as<int>(), choices, per_choice.as<float>());
}

}  // namespace te_backend
