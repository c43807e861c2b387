// One warp's 16 x 256 sums in registers, and the chunks in which they pass through shared memory.
#pragma once

#include "instructions.cuh"
#include "schedule.cuh"

namespace te_backend::sm90 {

constexpr int kWarpRows = 16, kLineBytes = 128;

// Of every 8 columns, a thread holds two in one row, and the same two 8 rows below.
using Sums = float[kTileCols / 2];

template <int kBuffers>
using Chunks = uint8_t[kBuffers][kWarpRows * kLineBytes];

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

__device__ __forceinline__ uint8_t* swizzled(uint8_t* chunk, int row, int byte) {
  return chunk + row * kLineBytes + (byte ^ row % 8 * 16);
}

// Where this thread's sums `index` and `index + 1`, counted from the chunk's first, lie.
template <typename T>
__device__ __forceinline__ T* pair_in(uint8_t* chunk, int index) {
  const int row = lane() / 4 + index % 4 * 4, col = index / 4 * 8 + lane() % 4 * 2;
  return reinterpret_cast<T*>(swizzled(chunk, row, col * sizeof(T)));
}

}  // namespace te_backend::sm90
