// A gated activation of one warp's sums, with the bits that its own kernel would give.
#pragma once

#include "../activated.cuh"
#include "output.cuh"

namespace te_backend::sm90 {

struct ActivationEpilogue {
  using T = nv_bfloat16;
  using Producer = Activated<T, 2, /*kCopiesInput=*/false, /*kWeighted=*/true, /*kGates=*/true>;
  static constexpr int kVectors = kWarpRows * kBlock / kLane / 32;  // that each thread makes

  Producer producer;
  Output out;

  template <typename K>
  __device__ __forceinline__ void run(const Work& work, Sums& sums, int warp, Chunks<2>& chunks,
                                      OutputWriter<K>& input_writer) const {
    if (work.rows == 0) return;
    // This code runs once a tile, so every branch in it would wait for the instruction cache.
    Output out = this->out;
    out.transposed = {}, out.e5m2 = false;
    if constexpr (K::kFp8) out.plain = {};
    if constexpr (K::kFp8 == K::kBlockwise) out.recorded_amax = {}, out.one_scale = false;
    if constexpr (!K::kBlockwise) out.rowwise = {}, out.one_scale = false;
    out.granularity = K::kBlockwise ? Granularity::kRowBlock : Granularity::kTensor;
    float weights[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(warp * kWarpRows + half * 8 + lane() / 4, work.rows - 1);
      weights[half] = producer.weights ? producer.weights[work.row + row] : 1;
    }
    const unsigned tile_col = work.col / kTileCols;
    const Place place = Place::of(out, work.tile);
    Writer<T> writer;
    writer.begin(out, place, work.tile, tile_col, threadIdx.x == 0);
    input_writer.write(work, sums, 0);

    // The function works on each element alone, so a vector can be any 8 sums of one row.
    Vector<T, kLane> vectors[kVectors];
    float input_amax = 0;
    const auto compute = [&](bool acts) {
      Producer producer = this->producer;
      producer.nonlinearity.function = Activation::kSilu;  // and its kin, by their coefficients
      producer.gating.acts = acts;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        Producer::Inputs<kLane> inputs;
        inputs.weight = weights[v % 2];
#pragma unroll
        for (int p = 0; p < 2; ++p) {
          Floats<kLane> values;
#pragma unroll
          for (int i = 0; i < kLane; ++i) values.at[i] = sums[p * kBlock / 2 + sum_index(v, i)];
          inputs.parts[p] = narrow<T>(values);
        }
        Vector<T, kLane> results[1];
        input_amax = larger(input_amax, producer.compute<kLane>(0, inputs, results));
        copy(&vectors[v], results);
      }
    };
    producer.gating.acts ? compute(true) : compute(false);
    if constexpr (K::kFp8 && !K::kBlockwise)
      producer.store_amax(work.tile * out.tile_cols + tile_col, warp, input_amax);

    put_in_rows(vectors, chunks);
    const unsigned row = work.tile * kBlock + warp * kWarpRows + lane() / kLanesPerRow;
    const unsigned col = tile_col * kBlock + lane() % kLanesPerRow * kLane;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (row + 2 * v >= place.live_end || col >= out.cols) clear(vectors[v]);
    }
    writer.write_rows(out, place, row, col, {2, 0}, vectors, /*whole=*/true);
    writer.end(out);
  }

 private:
  __device__ static constexpr int sum_index(int vector, int i) {
    return vector / 2 * 16 + i / 2 * 4 + vector % 2 * 2 + i % 2;
  }

  // From the tensor cores' order to the Writer's, in which half a warp holds a row.
  __device__ __forceinline__ static void put_in_rows(Vector<T, kLane> (&vectors)[kVectors],
                                                     Chunks<2>& chunks) {
    if (lane() == 0) wait_until_stores_are_read<0>();
    __syncwarp();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kLane; i += 2) {
        const int index = sum_index(v, i);
        *reinterpret_cast<nv_bfloat162*>(pair_in<T>(chunks[index / 32], index % 32)) =
            pairs(vectors[v])[i / 2];
      }
    }
    __syncwarp();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      uint8_t* const place = swizzled(chunks[lane() / 8 % 2], 2 * v + lane() / 16, lane() % 8 * 16);
      vectors[v] = te_backend::load<kLane>(reinterpret_cast<T*>(place));
    }
  }
};

}  // namespace te_backend::sm90
