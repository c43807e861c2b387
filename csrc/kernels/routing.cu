// Gives each token's choices of experts a row: by expert, and within an expert by token.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "api.h"
#include "launch.cuh"
#include "vector.cuh"

namespace te_backend {
namespace {

// In the first two kernels a block takes one expert.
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

// A block takes one chunk of the new order, and a last one takes any rows that are left over.
// Whatever the sizes and the order hold, every row gets a token that exists.
__global__ void __launch_bounds__(kThreads)
    chunks_kernel(const int64_t* sizes, const int64_t* order, int chunks, int64_t rows,
                  int* token_of_row, int* row_of_token, int64_t* choice_of_row, int64_t* counts) {
  wait_for_earlier_kernels();
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage[2];
  const auto clamp = [](int64_t value, int64_t most) { return max(min(value, most), int64_t{0}); };
  const auto size_of = [&](int64_t chunk) { return clamp(sizes[clamp(chunk, chunks - 1)], rows); };
  const int place = blockIdx.x;
  const int64_t chunk = place < chunks ? order[place] : chunks;
  int64_t old_rows = 0, new_rows = 0, first_token, first_row;
  for (int other = threadIdx.x; other < chunks; other += kThreads) {
    if (other < chunk) old_rows += size_of(other);
    if (other < place) new_rows += size_of(order[other]);
  }
  Scan(storage[0]).ExclusiveSum(old_rows, old_rows, first_token);
  Scan(storage[1]).ExclusiveSum(new_rows, new_rows, first_row);

  const int64_t count = place < chunks ? size_of(chunk) : rows;
  if (threadIdx.x == 0 && place < chunks) counts[place] = count;
  for (int64_t i = threadIdx.x; i < min(count, rows - first_row); i += kThreads) {
    const int64_t token = min(first_token + i, rows - 1), row = first_row + i;
    token_of_row[row] = token, choice_of_row[row] = token, row_of_token[token] = row;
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

void reorder_chunks(DeviceStream stream, Address sizes, Address order, int chunks, int rows,
                    Address token_of_row, Address row_of_choice, Address choice_of_row,
                    Address counts) {
  const DeviceGuard guard(stream.device);
  launch(stream, chunks_kernel, chunks + 1, kThreads, 0, sizes.as<int64_t>(), order.as<int64_t>(),
         chunks, rows, token_of_row.as<int>(), row_of_choice.as<int>(), choice_of_row.as<int64_t>(),
         counts.as<int64_t>());
}

void spread_over_choices(DeviceStream stream, Address per_row, int rows, Address row_of_choice,
                         int64_t choices, Address per_choice) {
  const DeviceGuard guard(stream.device);
  launch(stream, spread_kernel, ceil_div(choices, kThreads), kThreads, 0, per_row.as<float>(), rows,
         row_of_choice.as<int>(), choices, per_choice.as<float>());
}

}  // namespace te_backend
