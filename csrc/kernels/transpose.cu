// Transposes an FP8 matrix that has one scale.
#include "api.h"
#include "fp8.cuh"

namespace te_backend {
namespace {

constexpr int kThreads = 256, kWords = kBlock / 4;

// Words are permuted within a row, four at a time, so that reading down a column meets every bank.
__device__ __forceinline__ unsigned* staged(unsigned* tile, unsigned row, unsigned word) {
  return tile + row * kWords + (word ^ row / 16 * 4);
}

// A block takes 128 x 128 bytes. Each thread then writes 16 bytes to each of four rows.
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(const uint8_t* input, const float* scale, unsigned rows, unsigned padded_cols,
                     uint8_t* output, float* output_scale) {
  wait_for_earlier_kernels();
  __shared__ uint4 memory[kBlock * kWords / 4];
  unsigned* const tile = reinterpret_cast<unsigned*>(memory);
  const unsigned tile_cols = ceil_div(padded_cols, kBlock),
                 padded_rows = round_up(rows, kFp8Padding);
  const unsigned first_row = blockIdx.x / tile_cols * kBlock;
  const unsigned first_col = blockIdx.x % tile_cols * kBlock;
  if (blockIdx.x == 0 && threadIdx.x == 0) *output_scale = *scale;

  const unsigned lane = threadIdx.x % 8, team = threadIdx.x / 8;
#pragma unroll
  for (unsigned row = 0; row < kBlock; row += kThreads / 8) {
    Vector<unsigned, 4> words{};
    if (first_row + row + team < rows && first_col + lane * 16 < padded_cols) {
      const uint8_t* from =
          element(input, first_row + row + team, padded_cols, first_col + lane * 16);
      words = load<4>(reinterpret_cast<const unsigned*>(from));
    }
    store(staged(tile, row + team, lane * 4), words);
  }
  __syncthreads();

  const unsigned row = first_row + lane * 16, col = first_col + team * 4;
  if (row >= padded_rows || col >= padded_cols) return;
  Vector<unsigned, 4> columns[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const unsigned word = *staged(tile, lane * 16 + i, team);
#pragma unroll
    for (int c = 0; c < 4; ++c) columns[c].at[i / 4] |= (word >> 8 * c & 0xff) << 8 * (i % 4);
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    store(reinterpret_cast<unsigned*>(element(output, col + c, padded_rows, row)), columns[c]);
  }
}

}  // namespace

void transpose_fp8(DeviceStream stream, int rows, int cols, Address input, Address scale,
                   Address output, Address output_scale) {
  const DeviceGuard guard(stream.device);
  launch(stream, transpose_kernel, ceil_div(rows, kBlock) * ceil_div(cols, kBlock), kThreads, 0,
         input.as<uint8_t>(), scale.as<float>(), rows, round_up(cols, kFp8Padding),
         output.as<uint8_t>(), output_scale.as<float>());
}

}  // namespace te_backend
