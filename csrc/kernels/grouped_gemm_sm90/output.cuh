// Writes one warp's 16 x 256 sums, through shared memory, while the next tile is multiplied.
#pragma once

#include "stages.cuh"

namespace te_backend::sm90 {

template <typename K>
class OutputWriter {
  static constexpr bool kWeightGrad = K::kWeightGrad, kAddsTo16Bits = K::kAddsTo16Bits;
  static constexpr int kBuffers = K::kBuffers;

 public:
  __device__ OutputWriter(const Problem& problem, Chunks<kBuffers>& buffers, Barrier& arrived,
                          int warp)
      : problem_(problem), buffers_(buffers), arrived_(arrived), first_row_(warp * kWarpRows) {}

  __device__ __forceinline__ void begin(const Work& work) {
    if (!kWeightGrad || lane() != 0) return;
    if (work.group != acquired_) acquire(map(work));
    acquired_ = work.group;
    if constexpr (kAddsTo16Bits) {
#pragma unroll 1
      for (int first = 0; first < kTileCols; first += kLineBytes / sizeof(half)) {
        if (first_row_ < work.rows) prefetch(box(work, first));
      }
    }
  }

  // The first `complete` chunks already include the output's old values.
  __device__ __forceinline__ void write(const Work& work, Sums& sums, int complete) {
    if (first_row_ >= work.rows) return;
    if constexpr (kAddsTo16Bits) {
      const bool is_fp16 = problem_.output_stored.dtype == DType::kFloat16;
      return is_fp16 ? add_as<half>(work, sums) : add_as<nv_bfloat16>(work, sums);
    }
    if constexpr (K::kActivates) return write_as<nv_bfloat16>(work, sums, 0);
    switch (problem_.output_stored.dtype) {
      case DType::kFloat32:
        return write_as<float>(work, sums, complete);
      case DType::kFloat16:
        return write_as<half>(work, sums, 0);
      default:
        return write_as<nv_bfloat16>(work, sums, 0);
    }
  }

  __device__ void end() const {
    if (lane() == 0) wait_until_stores_are_done();
  }

 private:
  __device__ const CUtensorMap* map(const Work& work) const {
    return kWeightGrad ? problem_.maps + work.group : &problem_.output;
  }

  // Of the output, for a column of the tile.
  __device__ int column(const Work& work, int col) const {
    if constexpr (!K::kActivates) return work.col + col;
    return col / kBlock * (problem_.output_stored.cols / 2) + work.col / 2 + col % kBlock;
  }

  __device__ Box box(const Work& work, int first) const {
    return {map(work), column(work, first), work.row + first_row_};
  }

  // The copy engine would add a sum that is already rounded, and round again. So the old values
  // come here, as many chunks at once as there are buffers. No two groups may share an output.
  template <typename T>
  __device__ __forceinline__ void add_as(const Work& work, const Sums& sums) {
    constexpr int kCols = kLineBytes / sizeof(T);
#pragma unroll
    for (int chunk = 0; chunk < kTileCols / kCols; ++chunk) {
      const int first = chunk * kCols;
      if (work.col + first >= problem_.output_stored.cols) break;
      if (chunk % kBuffers == 0) {
        if (lane() == 0) {
          wait_until_stores_are_read<0>();
          arrived_.arrive_expecting(sizeof buffers_);
#pragma unroll
          for (int i = 0; i < kBuffers; ++i) {
            load(buffers_[i], box(work, first + i * kCols), arrived_, false);
          }
        }
        __syncwarp();
        arrived_.wait(lap_);
        lap_ ^= 1;
      }
      uint8_t* const buffer = buffers_[chunk % kBuffers];
#pragma unroll
      for (int i = 0; i < kCols / 2; i += 2) {
        Floats<2> pair = widen(te_backend::load<2>(pair_in<T>(buffer, i)));
        pair.at[0] += sums[first / 2 + i], pair.at[1] += sums[first / 2 + i + 1];
        te_backend::store(pair_in<T>(buffer, i), narrow<T>(pair));
      }
      show_writes_to_copy_engine();
      __syncwarp();
      if (lane() == 0) {
        store(box(work, first), buffer, false);
        commit_stores();
      }
    }
  }

  template <typename T>
  __device__ __forceinline__ void write_as(const Work& work, Sums& sums, int complete) {
    constexpr int kCols = kLineBytes / sizeof(T);
    if (!kWeightGrad && problem_.bias && work.owner >= 0) add_bias<T>(work, sums);
#pragma unroll
    for (int first = 0; first < kTileCols; first += kCols) {
      if constexpr (K::kActivates) {
        if (column(work, kBlock + first % kBlock) >= problem_.output_stored.cols) continue;
      } else {
        if (work.col + first >= problem_.output_stored.cols) break;
      }
      uint8_t* const buffer = buffers_[turn_];
      turn_ = turn_ + 1 == kBuffers ? 0 : turn_ + 1;
      if (lane() == 0) wait_until_stores_are_read<kBuffers - 1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kCols / 2; i += 2) {
        const Floats<2> pair{{sums[first / 2 + i], sums[first / 2 + i + 1]}};
        te_backend::store(pair_in<T>(buffer, i), narrow<T>(pair));
      }
      show_writes_to_copy_engine();
      __syncwarp();
      if (!kWeightGrad && work.rows - first_row_ < kWarpRows) {
        copy_last_rows<T>(work, column(work, first), buffer);
      } else if (lane() == 0) {
        const bool add = problem_.accumulate && first >= complete * kCols;
        store(box(work, first), buffer, add);
      }
      if (lane() == 0) commit_stores();
    }
  }

  template <typename T>
  __device__ __forceinline__ void add_bias(const Work& work, Sums& sums) const {
    const int cols = problem_.output_stored.cols;
#pragma unroll
    for (int i = 0; i < kTileCols / 8; ++i) {
      const int col = min(column(work, i * 8) + lane() % 4 * 2, cols - 2);
      const Floats<2> bias =
          widen(te_backend::load<2>(element(problem_.bias.as<T>(), work.group, cols, col)));
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[4 * i + j] += bias.at[j % 2];
    }
  }

  // The copy engine would run on into the next group's rows.
  template <typename T>
  __device__ void copy_last_rows(const Work& work, int first_col, uint8_t* buffer) const {
    const int cols = problem_.output_stored.cols, byte = lane() % 8 * 16;
    const int col = first_col + byte / sizeof(T);
#pragma unroll 1
    for (int row = lane() / 8; first_row_ + row < work.rows && col < cols; row += 4) {
      T* const to =
          element(problem_.output_stored.data.as<T>(), work.row + first_row_ + row, cols, col);
      *reinterpret_cast<uint4*>(to) = *reinterpret_cast<uint4*>(swizzled(buffer, row, byte));
    }
  }

  const Problem& problem_;
  Chunks<kBuffers>& buffers_;
  Barrier& arrived_;  // a kernel uses it either here or in AccumulateEpilogue
  int first_row_, turn_ = 0, acquired_ = -1;
  unsigned lap_ = 0;
};

}  // namespace te_backend::sm90
