// A gated activation's backward pass on a tile's sums, with the bits that its own kernel would
// give.
//
// It takes 128 columns at a time. The sums, the argument and the factor each lie in shared memory,
// where the three results replace them, to be read once more by columns.
#pragma once

#include "../activation_gradient.cuh"
#include "multiplier.cuh"

namespace te_backend::sm90 {

struct GradientEpilogue {
  using T = nv_bfloat16;
  using Producer = ActivationGradient<T, 2, PlainInput<T>, /*kWeighted=*/true, /*kGates=*/true>;
  static constexpr int kOutputs = Producer::kOutputs, kBatch = 4;
  static_assert(kMultiplyingWarps * 32 == kTileThreads);

  Producer producer;
  Outputs<kOutputs> outputs;

  template <typename K>
  __device__ __forceinline__ void run(const Work& work, Sums& sums, int warp, Shared<K>& shared,
                                      Multiplier<K>& multiplier) const {
    static_assert(sizeof shared.chunks == sizeof shared.b[0]);
    const int own_row = warp * kWarpRows + lane() % kWarpRows;
    const float weight =
        producer.weights && own_row < work.rows ? producer.weights[work.row + own_row] : 1;
    nv_bfloat162 grads[2][kBlock / 4];
#pragma unroll
    for (int i = 0; i < kTileCols / 4; ++i) {
      grads[i / 32][i % 32] = __float22bfloat162_rn({sums[2 * i], sums[2 * i + 1]});
    }
    const int end = min(work.col + kTileCols, producer.cols);
#pragma unroll 1
    for (int first_col = work.col; first_col < end; first_col += kBlock) {
      T* const own = reinterpret_cast<T*>(shared.chunks);
#pragma unroll
      for (int i = 0; i < kBlock / 4; ++i) {
        const int row = warp * kWarpRows + i % 2 * 8 + lane() / 4;
        reinterpret_cast<nv_bfloat162*>(grad_in(own, row, i / 2))[lane() % 4] = grads[0][i];
        grads[0][i] = grads[1][i];
      }
      __syncwarp();
      const unsigned argument = multiplier.await_stage(), factor = multiplier.await_stage();
      T* const tiles[] = {own, reinterpret_cast<T*>(shared.b[argument]),
                          reinterpret_cast<T*>(shared.b[factor])};
      if (work.rows) write_half<K>(work.tile, first_col, warp, weight, tiles);
      show_writes_to_copy_engine();  // It writes there next.
      __syncwarp();
      multiplier.release(argument);
      multiplier.release(factor);
    }
  }

 private:
  __device__ static T* grad_in(T* tile, unsigned row, unsigned vector) {
    return tile + row * kBlock + (vector ^ row % 8) * kLane;
  }

  __device__ static void sync_multiplying_warps() {
    asm volatile("bar.sync 1, %0;" ::"n"(kTileThreads) : "memory");
  }

  template <typename K>
  __device__ __forceinline__ void write_half(unsigned tile_row, unsigned first_col, int warp,
                                             float weight, T* const (&tiles)[kOutputs]) const {
    Producer producer = this->producer;
    producer.nonlinearity.function = Activation::kSilu;
    Outputs<kOutputs> outputs = this->outputs;
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      Output& out = outputs.at[o];
      if constexpr (K::kFp8) out.plain = {};
      if constexpr (!K::kFp8) out.transposed = {};
      if (!K::kFp8 || o == 0) out.rowwise = {};
      if constexpr (K::kFp8 == K::kBlockwise) out.recorded_amax = {}, out.one_scale = false;
      out.e5m2 = o > 0 && K::kDType == DType::kE5M2;
      out.granularity = K::kBlockwise ? Granularity::kRowBlock : Granularity::kTensor;
    }
    const Place place = Place::of(outputs.at[0], tile_row);
    const unsigned first_row = tile_row * kBlock, cols = producer.cols;
    const unsigned vector = lane() % kLanesPerRow, col = first_col + vector * kLane;
    Writer<T> writers[kOutputs];
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      writers[o].begin(outputs.at[o], place, tile_row, first_col / kBlock, threadIdx.x == 0);
    }
#pragma unroll 1
    for (int done = 0; done < kWarpRows; done += 2 * kBatch) {
      const unsigned top = warp * kWarpRows + done + lane() / kLanesPerRow;
      Producer::Inputs<kLane> inputs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned row = top + 2 * i;
        inputs[i].grad = te_backend::load<kLane>(grad_in(tiles[0], row, vector));
#pragma unroll
        for (int p = 0; p < 2; ++p) {
          inputs[i].parts[p] =
              te_backend::load<kLane>(tiles[1 + p] + row * kBlock + vector * kLane);
        }
        inputs[i].weight = __shfl_sync(kWholeWarp, weight, row % kWarpRows);
      }
      __syncwarp();
      Vector<T, kLane> vectors[kOutputs][kBatch];
      float row_sums[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Vector<T, kLane> results[kOutputs];
        row_sums[i] = 0 + producer.compute<kLane>(col, inputs[i], results);
#pragma unroll
        for (int o = 0; o < kOutputs; ++o) copy(&vectors[o][i], &results[o]);
      }
      if (first_row + kBlock > place.live_end || first_col + kBlock > cols) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first_row + top + 2 * i < place.live_end && col < cols) continue;
          for (auto& output : vectors) clear(output[i]);
          row_sums[i] = 0;
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float sum = sum_across<kLanesPerRow>(row_sums[i]);
        const unsigned row = first_row + top + 2 * i;
        if (producer.weights && vector == 0 && row < place.end) {
          producer.store_row_sum(first_col / kBlock, row + place.shift, sum);
        }
      }
#pragma unroll
      for (int o = 0; o < kOutputs; ++o) {
        const Output& out = outputs.at[o];
        writers[o].write_rows(out, place, first_row + top, col, {2, 0}, vectors[o], /*whole=*/true);
        if (!out.by_column) continue;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          te_backend::store(staged(tiles[o], top + 2 * i, vector), vectors[o][i]);
        }
      }
    }

    const bool by_column = outputs.at[0].by_column || outputs.at[1].by_column;
    if (by_column) sync_multiplying_warps();
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      const Output& out = outputs.at[o];
      writers[o].end(out);
      if (out.by_column) write_columns(writers[o], out, tiles[o], first_row, first_col, cols);
    }
    if (by_column) sync_multiplying_warps();
  }
};

}  // namespace te_backend::sm90
