// The one kernel behind every elementwise producer: it walks a result in 128 x 128 tiles, and
// writes each tile by rows and, through shared memory, by columns.
//
// A Producer says what the elements are:
//   using Element;                                     the dtype of its results
//   static constexpr int kOutputs, kRowsInFlight, kResidentBlocks;
//   Column<N> column<N>(col);                          what holds for all rows of N columns
//   Inputs<N> fetch<N>(column, row);                   the loads for those columns of one row
//   void compute<N>(column, inputs, Vector<Element, N> (&results)[kOutputs]);
// N is 8, or 1 where rows are not 16-byte aligned. (row, col) is always inside the matrix.
// If `SumsRows` is std::true_type, `compute` returns a float, which each tile sums along rows for
//   void store_row_sum(tile_col, row, sum);
// If `MeasuresInput` is, `compute` returns a magnitude, and each warp gives its largest to
//   void store_amax(tile, warp, amax);
// If `ReadsGroup` is std::true_type, `column` also gets the tile's group, or 0 for spare rows.
// The first Output says how the rows are grouped.
#pragma once

#include "writer.cuh"

namespace te_backend {

constexpr int kTileThreads = 256;
constexpr int kLanesPerRow = kBlock / kLane;
constexpr int kRowStep = kTileThreads / kLanesPerRow;

// For a Producer that needs to know nothing of a column but its number.
struct NumberedColumns {
  template <int N>
  __device__ unsigned column(unsigned col) const {
    return col;
  }
};

template <int kCount>
struct Outputs {
  Output at[kCount];
};

// Lanes are permuted within a row, so that reading down a column meets every bank.
template <typename T>
__device__ __forceinline__ T* staged(T* tile, unsigned row, unsigned lane) {
  return tile + row * kBlock + (lane ^ row / 16) * kLane;
}

template <typename T>
__device__ __forceinline__ void write_columns(const Writer<T>& writer, const Output& out, T* tile,
                                              unsigned first_row, unsigned first_col,
                                              unsigned cols) {
  const unsigned row = threadIdx.x % 8 * 16, pair = threadIdx.x % 32 / 8 * 2;
#pragma unroll 1
  for (unsigned lane = threadIdx.x / 32; lane < kLanesPerRow; lane += kTileThreads / 32) {
    if (first_col + lane / 2 * kFp8Padding >= cols) break;
    Floats<16> left, right;
    const T* top = staged(tile, row, lane) + pair;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const Floats<2> both = widen(load<2>(top + i * kBlock));
      left.at[i] = both.at[0];
      right.at[i] = both.at[1];
    }
    writer.write_column(out, first_row + row, first_col + lane * kLane + pair, left);
    writer.write_column(out, first_row + row, first_col + lane * kLane + pair + 1, right);
  }
}

template <typename Producer, typename = void>
constexpr bool kSumsRows = false;
template <typename Producer>
constexpr bool kSumsRows<Producer, std::void_t<typename Producer::SumsRows>> =
    Producer::SumsRows::value;

template <typename Producer, typename = void>
constexpr bool kMeasuresInput = false;
template <typename Producer>
constexpr bool kMeasuresInput<Producer, std::void_t<typename Producer::MeasuresInput>> =
    Producer::MeasuresInput::value;

template <typename Producer, typename = void>
constexpr bool kReadsGroup = false;
template <typename Producer>
constexpr bool kReadsGroup<Producer, std::void_t<typename Producer::ReadsGroup>> =
    Producer::ReadsGroup::value;

template <int N, typename Producer>
__device__ __forceinline__ auto column_of(const Producer& producer, unsigned col, Place place) {
  if constexpr (kReadsGroup<Producer>) {
    return producer.template column<N>(col, place.group);
  } else {
    return producer.template column<N>(col);
  }
}

template <typename Producer, bool kWhole>
__global__ void __launch_bounds__(kTileThreads, Producer::kResidentBlocks)
    tile_kernel(const __grid_constant__ Producer producer,
                const __grid_constant__ Outputs<Producer::kOutputs> outputs, unsigned cols,
                bool reverse) {
  wait_for_earlier_kernels();
  using T = typename Producer::Element;
  constexpr int kOutputs = Producer::kOutputs, kBatch = kWhole ? Producer::kRowsInFlight / 2 : 1;
  extern __shared__ uint4 shared[];

  const unsigned tile = reverse ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const unsigned tile_cols = (cols + kBlock - 1) / kBlock;
  const unsigned first_row = tile / tile_cols * kBlock, first_col = tile % tile_cols * kBlock;
  const unsigned lane = threadIdx.x % kLanesPerRow, col = first_col + lane * kLane;
  const Place place = Place::of(outputs.at[0], first_row / kBlock);
  if (place.end == first_row) return;
  const unsigned rows = place.live_end;
  const bool at_edge = first_row + kBlock > rows || first_col + kBlock > cols;

  // Threads past the edge read a clamped position, so that no load sits behind a branch.
  constexpr int N = kWhole ? kLane : 1;
  const auto column = column_of<N>(producer, col < cols ? col : 0, place);
  typename Producer::template Inputs<N> now[kBatch], next[kBatch];
  const auto fetch_next = [&](unsigned row) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      next[i] =
          producer.template fetch<N>(column, min(row + i * kRowStep, place.end - 1) + place.shift);
    }
  };
  if constexpr (kWhole) fetch_next(first_row + threadIdx.x / kLanesPerRow);

  Writer<T> writers[kOutputs];
  T *tiles[kOutputs], *unused = reinterpret_cast<T*>(shared);
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    writers[o].begin(outputs.at[o], place, first_row / kBlock, first_col / kBlock,
                     threadIdx.x == 0);
    tiles[o] = unused;
    if (outputs.at[o].by_column) unused += kBlock * kBlock;
  }

  [[maybe_unused]] float input_amax = 0;
#pragma unroll 1
  for (unsigned done = 0; done < kBlock; done += kBatch * kRowStep) {
    const unsigned tile_row = done + threadIdx.x / kLanesPerRow, row = first_row + tile_row;
    Vector<T, kLane> vectors[kOutputs][kBatch] = {};
    Vector<T, N> results[kOutputs];
    float row_sums[kBatch] = {};
    const auto compute = [&](const auto& column, const auto& inputs, float& row_sum) {
      if constexpr (kSumsRows<Producer>) {
        row_sum += producer.template compute<N>(column, inputs, results);
      } else if constexpr (kMeasuresInput<Producer>) {
        input_amax = larger(input_amax, producer.template compute<N>(column, inputs, results));
      } else {
        producer.template compute<N>(column, inputs, results);
      }
    };
    if constexpr (kWhole) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) now[i] = next[i];
      if (done + kBatch * kRowStep < kBlock) fetch_next(row + kBatch * kRowStep);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        compute(column, now[i], row_sums[i]);
#pragma unroll
        for (int o = 0; o < kOutputs; ++o) copy(&vectors[o][i], &results[o]);
      }
      if (at_edge) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (row + i * kRowStep < rows && col < cols) continue;
          for (auto& output : vectors) clear(output[i]);
          row_sums[i] = 0;
        }
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < kLane && row < rows && col + i < cols; ++i) {
        const auto single = column_of<1>(producer, col + i, place);
        compute(single, producer.template fetch<1>(single, row + place.shift), row_sums[0]);
#pragma unroll
        for (int o = 0; o < kOutputs; ++o) vectors[o][0].at[i] = results[o].at[0];
      }
    }
    if constexpr (kSumsRows<Producer>) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float sum = sum_across<kLanesPerRow>(row_sums[i]);
        if (lane == 0 && row + i * kRowStep < place.end) {
          producer.store_row_sum(first_col / kBlock, row + i * kRowStep + place.shift, sum);
        }
      }
    }
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      const Output& out = outputs.at[o];
      writers[o].write_rows(out, place, row, col, {kRowStep, 0}, vectors[o], kWhole);
      if (!out.by_column) continue;
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        store(staged(tiles[o], tile_row + i * kRowStep, lane), vectors[o][i]);
    }
  }

  if constexpr (kMeasuresInput<Producer>) producer.store_amax(tile, threadIdx.x / 32, input_amax);
  __syncthreads();
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    const Output& out = outputs.at[o];
    writers[o].end(out);
    if (out.by_column) write_columns(writers[o], out, tiles[o], first_row, first_col, cols);
  }
}

template <typename Producer>
void launch_tiles(DeviceStream stream, Matrix shape, const Producer& producer,
                  const Outputs<Producer::kOutputs>& outputs, bool whole, bool reverse) {
  constexpr int kTileBytes = kBlock * kBlock * sizeof(typename Producer::Element);
  int shared_bytes = 0;
  for (const Output& out : outputs.at) shared_bytes += out.by_column ? kTileBytes : 0;
  const auto kernel = whole ? tile_kernel<Producer, true> : tile_kernel<Producer, false>;
  if (shared_bytes > 48 * 1024) {
    int available;
    check(
        cudaDeviceGetAttribute(&available, cudaDevAttrMaxSharedMemoryPerBlockOptin, stream.device));
    // sm_89 has room for only one FP32 tile, so there each output takes a pass of its own.
    if (shared_bytes > std::max(available, kTileBytes)) {
      for (int kept = 0; kept < Producer::kOutputs; ++kept) {
        Outputs<Producer::kOutputs> alone;
        for (int o = 0; o < Producer::kOutputs; ++o) {
          alone.at[o] = o == kept ? outputs.at[o] : outputs.at[o].left_out();
        }
        launch_tiles(stream, shape, producer, alone, whole, reverse);
      }
      return;
    }
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  const unsigned tiles = outputs.at[0].tile_rows * ceil_div(shape.cols, kBlock);
  launch(stream, kernel, tiles, kTileThreads, shared_bytes, producer, outputs, shape.cols, reverse);
}

inline void clear_measured_amax(DeviceStream stream, const Output& out) {
  check(cudaMemsetAsync(out.measured_amax.as<float>(), 0, out.amax_count() * sizeof(float),
                        stream.get()));
}

// Writes the producer's results, after a pass for their amax if an output asks for one.
// `whole` says that the producer's inputs can be read 16 bytes at a time.
template <typename Producer>
void produce(DeviceStream stream, Matrix shape, const Producer& producer,
             const Outputs<Producer::kOutputs>& outputs, bool whole) {
  const DeviceGuard guard(stream.device);
  whole = whole && shape.cols % kLane == 0;
  bool measure = false;
  Outputs<Producer::kOutputs> measuring;
  for (int o = 0; o < Producer::kOutputs; ++o) {
    const Output& out = outputs.at[o];
    measuring.at[o] = out.measuring();
    measure |= out.measure;
    whole = whole && aligned(out.plain);
    if (out.measure && out.first_col == 0) clear_measured_amax(stream, out);
  }
  // Each pass starts where the one before it ended, among the lines that are still in L2.
  if (measure) launch_tiles(stream, shape, producer, measuring, whole, /*reverse=*/true);
  launch_tiles(stream, shape, producer, outputs, whole, /*reverse=*/!measure);
}

}  // namespace te_backend
