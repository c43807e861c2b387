// The order of a grouped GEMM's tiles, and where the operands of each lie.
//
// A block makes 128 x 256 of `a @ b.T`. The two blocks of a cluster take tiles one above the other,
// and each loads half of `b` for both, unless a group ends between them.
#pragma once

#include <cuda.h>

#include "../groups.cuh"

namespace te_backend::sm90 {

constexpr int kTileRows = kBlock, kTileCols = 2 * kBlock, kClusterBlocks = 2;
constexpr int kBandHeight = 8;  // the clusters at work cover a square, which they read from L2

struct Problem {
  CUtensorMap a, b,
      output;               // where the output is not stored, the last is of the activation's input
  const CUtensorMap* maps;  // one a group: of `b` if it is not FP8, or of a weight gradient
  Groups groups;
  GemmMatrix a_stored, b_stored, output_stored;
  int b_rows_a_group, b_cols_a_group;  // one of them steps through stacked FP8 weights
  Address bias;
  const int* token_of_row;
  bool accumulate;
  bool may_fetch_old;  // the outputs are FP32, and no two groups share one
};

struct Work {
  int group;         // whose operands are read
  int depth;         // of the sum
  int a_row, a_sum;  // where each operand starts: across the sum, and along it
  int b_row, b_sum;
  int row, rows, col;  // of the output
  int owner;           // of those rows: `group`, kSpare or kRefused
  bool shares_b;
  int tile;  // among the groups' rows
};

// The two tiles that a cluster makes together.
struct alignas(16) TilePair {
  int matrix;  // of the outputs
  int upper_tile, col;
  int exists;  // zero once all have been handed out
};

// With kWeightGrad the sum runs over a group's rows, and each group has an output of its own.
template <bool kWeightGrad>
class TileOrder {
 public:
  __device__ explicit TileOrder(const Problem& problem)
      : height_(ceil_div(
            kWeightGrad ? ceil_div(problem.output_stored.rows, kTileRows) : problem.groups.tiles,
            kClusterBlocks)),
        width_(ceil_div(problem.output_stored.cols, kTileCols)),
        size_(height_ * width_ * (kWeightGrad ? problem.groups.count : 1)) {}

  __device__ unsigned size() const { return size_; }

  __device__ TilePair at(unsigned index) const {
    if (index >= size_) return {};
    const unsigned matrix = kWeightGrad ? index / (height_ * width_) : 0;
    index -= matrix * height_ * width_;
    const unsigned top = index / (kBandHeight * width_) * kBandHeight;
    const unsigned band = min(kBandHeight, height_ - top), within = index - top * width_;
    const int upper_tile = (top + within % band) * kClusterBlocks, col = within / band * kTileCols;
    return {static_cast<int>(matrix), upper_tile, col, true};
  }

 private:
  unsigned height_, width_, size_;
};

template <bool kWeightGrad, bool kFp8>
class WorkFinder {
 public:
  __device__ WorkFinder(const Problem& problem, int rank) : problem_(problem), rank_(rank) {}

  __device__ Work of(TilePair pair) const {
    return kWeightGrad ? weight_tile(pair.matrix, pair.upper_tile + rank_, pair.col)
                       : row_tile(pair.upper_tile, pair.col);
  }

 private:
  __device__ Work weight_tile(int group, int tile, int col) const {
    const Span span = group_span(problem_.groups, group);
    const int row = tile * kTileRows, start = kFp8 ? span.first_tile * kBlock : span.first_row;
    const int rows = problem_.output_stored.rows - row;
    return {group, span.rows, row, start, col, start, row, rows, col, group, true, tile};
  }

  // Spare tiles come last. One below a group's tile goes through the motions beside it.
  __device__ Work row_tile(int upper_tile, int col) const {
    const Span upper = tile_span(problem_.groups, upper_tile);
    const Span lower = tile_span(problem_.groups, upper_tile + 1);
    const Span own = rank_ ? lower : upper;
    const int group = max(max(own.group, upper.group), 0);
    return {group,
            upper.group < 0 ? 0 : problem_.a_stored.cols,
            kFp8 ? (upper_tile + rank_) * kTileRows : own.first_row,
            0,
            group * problem_.b_rows_a_group + col,
            group * problem_.b_cols_a_group,
            own.first_row,
            own.rows,
            col,
            own.group,
            lower.group <= upper.group,
            upper_tile + rank_};
  }

  const Problem& problem_;
  int rank_;
};

}  // namespace te_backend::sm90
