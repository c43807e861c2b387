// How rows divide among groups, as kernels read it from device memory.
//
// Plain matrices hold their groups' rows back to back. In FP8 forms each group starts a new tile of
// 128 rows and is padded with zeros, so that no scale and no step of a GEMM spans two groups.
#pragma once

#include <algorithm>

#include "api.h"
#include "fp8.cuh"

namespace te_backend {

constexpr int kSpare = -1;    // the "group" of rows past the last one; their results are zeros
constexpr int kRefused = -2;  // of all rows, if the counts were bad; GEMMs write NaN there

// A whole group, or one tile of it. A tile that no group needs has no rows.
struct alignas(16) Span {
  int group;
  int first_row, rows;  // in plain matrices
  int first_tile;       // of the group
};

__device__ __forceinline__ Span span_at(Groups groups, int index) {
  const int4 span = __ldg(groups.spans.as<int4>() + index);
  return {span.x, span.y, span.z, span.w};
}
__device__ __forceinline__ Span group_span(Groups groups, int group) {
  return span_at(groups, group);
}
__device__ __forceinline__ Span tile_span(Groups groups, int tile) {
  return span_at(groups, groups.count + tile);
}

// It follows the spans, and is zero between grouped GEMMs. So those of one table must take turns.
__device__ __forceinline__ unsigned* tile_counter(Groups groups) {
  return reinterpret_cast<unsigned*>(groups.spans.as<Span>() + groups.count + groups.tiles);
}

// The group that has this row of the plain matrices, or kSpare.
__device__ __forceinline__ int group_of_row(Groups groups, int row) {
  int low = 0, high = groups.count - 1;
  while (low < high) {  // It finds the last group that starts at or before the row.
    const int middle = (low + high + 1) / 2;
    if (group_span(groups, middle).first_row <= row) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const Span span = group_span(groups, low);
  return row < span.first_row + span.rows ? low : kSpare;
}

// One address for each group. They travel as a kernel's parameter, which a graph can capture.
struct Addresses {
  Address at[kMostGroups];

  explicit Addresses(const std::vector<Address>& list) {
    if (list.size() > kMostGroups) throw std::invalid_argument("too many groups");
    std::copy(list.begin(), list.end(), at);
  }
};

}  // namespace te_backend
