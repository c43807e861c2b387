// Divides a pass into pieces of work, and orders them.
#pragma once

#include "tiles.cuh"

namespace te_backend::attention {

// The tokens of a pass's rows, and those of the other side that each one meets.
struct Side {
  int tokens, others, before, after;
  const int2* ranges;

  static Side of_queries(const Fp8Attention& x) {
    return {x.queries, x.keys, x.before, x.after, x.query_ranges.as<int2>()};
  }
  static Side of_keys(const Fp8Attention& x) {
    return {x.keys, x.queries, x.after, x.before, x.key_ranges.as<int2>()};
  }
  __device__ int2 range(int token) const {
    token = min(token, tokens - 1);
    if (ranges) return ranges[token];
    return {min(max(token - before, 0), others), min(max(token + after + 1, 0), others)};
  }
};

struct alignas(16) Work {
  int head;      // counted over the batch; negative once nothing is left
  int row, end;  // its own tokens
  int start;     // the first token of the first tile on the other side
  int tiles;     // at least one
  int group;
  float factor;      // takes a product of FP8 rows to a score in base 2
  float unscale[2];  // of the results
};

// The token of one of a thread's two rows.
__device__ __forceinline__ int token_of(const Work& work, int row) {
  return work.row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row;
}

// Hands out the longest work first, within sections of so few heads that they stay in L2.
struct Schedule {
  Side side;
  int heads;
  bool last_is_longest;  // under a causal mask
  int* counter;
  int blocks = 0, section = 0;

  // A section holds about two rounds of work, or its longest would outlast the rest.
  void divide(int rows, int multiprocessors) {
    blocks = ceil_div(side.tokens, rows);
    section = ceil_div(heads, std::max(heads * blocks / (multiprocessors * 15 / 8), 1));
  }

  template <int kRows, int kStep>
  __device__ Work work(int number) const {
    // Counting from the end makes the first section the small one.
    const int left = heads * blocks - 1 - number;
    if (left < 0) return {-1};
    const int first = left / (section * blocks) * section, count = min(section, heads - first);
    const int place = left - first * blocks, rank = place / count;
    // The block that lacks some rows is the shortest.
    const int whole_panels = (side.tokens + kPanel - 1) / kPanel * kPanel;
    const int from =
        last_is_longest ? whole_panels - (blocks - rank) * kRows : (blocks - 1 - rank) * kRows;
    const int row = max(from, 0), end = min(from + kRows, side.tokens);
    const int start = min(side.range(row).x, side.others - 1) / kStep * kStep;
    const int tiles = (side.range(end - 1).y - start + kStep - 1) / kStep;
    return {first + place % count, row, end, start, max(tiles, 1)};
  }

  // The element at which a row of a contiguous [tokens, heads, width] begins.
  __device__ int64_t row_start(const Work& work, int token, int width) const {
    return (int64_t{token} * heads + work.head) * width;
  }
};

}  // namespace te_backend::attention
