// The thread that fills the stages through the copy engine.
#pragma once

#include "stages.cuh"

namespace te_backend::sm90 {

// Loads 128 rows of an operand, for one step of the sum, of which `left` terms remain.
template <typename K, bool kTransposed>
__device__ __forceinline__ void load_half(uint8_t* to, const CUtensorMap* map, int row, int sum,
                                          int left, Barrier& filled, bool for_both) {
  constexpr int kBoxes = kTransposed ? 2 : 1;
#pragma unroll
  for (int i = 0; i < kBoxes; ++i) {
    const int x = row + i * kBlock / kBoxes, zeros = max(K::kStepDepth - left, 0);
    const Box box = !kTransposed     ? Box{map, sum, x}
                    : K::kWeightGrad ? Box{map, x, -zeros, sum}
                                     : Box{map, x, sum};
    load(to + i * kHalfBytes / kBoxes, box, filled, for_both);
  }
}

// For each half of a weight, the run of 128 x 128 tiles' scales that holds this step's.
__device__ __forceinline__ void load_tile_scales(float* to, const GemmMatrix& weights, int row,
                                                 int half_step, unsigned sum, Barrier& filled) {
  constexpr unsigned kRun = kScalesALoad * kBlock;
  const unsigned stride = (weights.cols + kRun - 1) / kRun * kScalesALoad;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned tile_row = unsigned(min(row + half * half_step, weights.rows - 1)) / kBlock;
    load(to + half * kScalesALoad,
         element(weights.scales.as<float>(), tile_row, stride, sum / kRun * kScalesALoad),
         kScalesALoad * sizeof(float), filled);
  }
}

template <typename K>
__device__ __forceinline__ void feed_activation_input(const Problem& problem, const Work& work,
                                                      Shared<K>& shared, Ring& ring) {
  for (int i = 0; i < input_stages<K>(problem, work); ++i, ring.advance()) {
    Barrier& filled = shared.filled[ring.stage];
    shared.freed[ring.stage].wait(ring.lap ^ 1);
    filled.arrive_expecting(work.rows ? sizeof shared.b[0] : 0);
    const int col = i % 2 * problem.output_stored.cols + work.col + i / 2 * kBlock;
    if (work.rows) load(shared.b[ring.stage], {&problem.output, col, work.row}, filled, false);
  }
}

template <typename K>
__device__ __forceinline__ void feed(const Problem& problem, Shared<K>& shared) {
  Ring ring;
  const CUtensorMap* b = &problem.b;
  for_each_tile<K>(
      problem, TileDealer<K::kWeightGrad>(problem, shared.mailbox), [&](const Work& work) {
        if (!K::kFp8 && !K::kWeightGrad && b != problem.maps + work.group) {
          acquire(b = problem.maps + work.group);
        }
        const auto scale_bytes = [](const GemmMatrix& matrix, int row, int most) {
          return max(min(matrix.rows - row, most), 0) * int{sizeof(float)};
        };
        const bool loads_a = K::kWeightGrad || !problem.token_of_row;
        const int halves = !K::kFp8 || has_both_halves<K>(problem, work) ? 2 : 1;
        const int b_row = K::kActivates ? work.b_row - work.col / 2 : work.b_row;
        const int half_step = K::kActivates ? problem.output_stored.cols / 2 : kBlock;
        const int a_scale_bytes =
            K::kBlockwise && loads_a ? scale_bytes(problem.a_stored, work.a_row, kTileRows) : 0;
        const int b_scale_bytes = K::kColumnScales
                                      ? scale_bytes(problem.b_stored, work.b_row, kTileCols)
                                  : K::kTileScales ? sizeof shared.b_scales[0]
                                                   : 0;

        for (int done = 0; done < work.depth; done += K::kStepDepth, ring.advance()) {
          const int left = work.depth - done, stage = ring.stage;
          Barrier& filled = shared.filled[stage];
          shared.freed[stage].wait(ring.lap ^ 1);
          filled.arrive_expecting((loads_a + halves) * kHalfBytes + a_scale_bytes + b_scale_bytes);
          if (loads_a) {
            load_half<K, K::kTransposedA>(shared.a[stage], &problem.a, work.a_row,
                                          work.a_sum + done, left, filled, false);
          }
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            if (half == halves || (work.shares_b && half != rank_in_cluster())) continue;
            load_half<K, K::kTransposedB>(shared.b[stage][half], b, b_row + half * half_step,
                                          work.b_sum + done, left, filled, work.shares_b);
          }
          const auto load_scales = [&](float* to, const GemmMatrix& matrix, int row, int bytes) {
            const int block = (work.a_sum + done) / kBlock;
            if (bytes)
              load(to, element(matrix.scales.as<float>(), block, matrix.rows, row), bytes, filled);
          };
          load_scales(shared.a_scales[stage], problem.a_stored, work.a_row, a_scale_bytes);
          if constexpr (K::kTileScales) {
            load_tile_scales(shared.b_scales[stage], problem.b_stored, b_row, half_step,
                             work.b_sum + done, filled);
          } else {
            load_scales(shared.b_scales[stage], problem.b_stored, work.b_row, b_scale_bytes);
          }
        }
        feed_activation_input(problem, work, shared, ring);
      });
}

}  // namespace te_backend::sm90
