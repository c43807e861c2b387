// Sums one warp's 16 x 256 of a tile, from the stages as they arrive.
#pragma once

#include "accumulate_epilogue.cuh"
#include "stages.cuh"

namespace te_backend::sm90 {

template <typename K>
class Multiplier {
 public:
  __device__ Multiplier(const Problem& problem, Shared<K>& shared, int warp)
      : problem_(problem),
        shared_(shared),
        warp_(warp),
        accumulate_epilogue_(problem, shared.chunks[warp], shared.fetched[warp], warp) {}

  __device__ int complete_chunks() const { return accumulate_epilogue_.added(); }

  __device__ __forceinline__ void run(const Work& work, Sums& sums) {
    if constexpr (K::kFetchesOld) accumulate_epilogue_.begin(work);
    for (float& sum : sums) sum = 0;
    if (work.depth > 0) {
      if constexpr (!K::kFp8) {
        sum_plain(work, sums);
      } else if (has_both_halves<K>(problem_, work)) {
        sum_fp8<true>(work, sums);
      } else {
        sum_fp8<false>(work, sums);
      }
    }
    if (work.owner < 0) {
      for (float& sum : sums) sum = work.owner == kSpare ? 0 : NAN;
    }
  }

  // For an epilogue whose input comes through the ring.
  __device__ unsigned await_stage() {
    const Ring now = ring_;
    shared_.filled[now.stage].wait(now.lap);
    ring_.advance();
    return now.stage;
  }

  // Both blocks' feeders write into a stage, so both must hear of it.
  __device__ void release(unsigned stage) const {
    if (lane() < kClusterBlocks) shared_.freed[stage].arrive_in(lane());
  }

 private:
  __device__ Operand<K::kTransposedA> a_in(unsigned stage) const {
    const uint8_t* const own_rows = shared_.a[0] + warp_ / 4 * kHalfBytes / 2;
    return Operand<K::kTransposedA>(own_rows).plus(stage * sizeof shared_.a[0]);
  }

  __device__ Operand<K::kTransposedB> b_in(unsigned stage) const {
    return Operand<K::kTransposedB>(shared_.b[0]).plus(stage * sizeof shared_.b[0]);
  }

  __device__ __forceinline__ void sum_plain(const Work& work, Sums& sums) {
    unsigned previous = 0;
    pin(sums);
    for (int done = 0; done < work.depth; done += K::kStepDepth, ring_.advance()) {
      shared_.filled[ring_.stage].wait(ring_.lap);
      const auto a = a_in(ring_.stage);
      const auto b = b_in(ring_.stage);
      begin_products();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        multiply_add<K::kDType, K::kTransposedA, K::kTransposedB>(sums, a.quarter(i), b.quarter(i));
      }
      commit_products();
      wait_for_products<1>();
      if (done > 0) release(previous);
      previous = ring_.stage;
    }
    wait_for_products<0>();
    pin(sums);
    release(previous);
  }

  // The tensor cores keep few bits of an FP8 sum, so every 128 terms are added up in FP32. While
  // one warpgroup does that, the other has the tensor cores. That leaves no time for anything
  // else, so the next stage is found and awaited while this one's last products run.
  template <bool kBothHalves>
  __device__ __forceinline__ void sum_fp8(const Work& work, Sums& sums) {
    float part[kBlock / 2], tensor_scale = 1;
    if constexpr (!K::kBlockwise) {
      tensor_scale = problem_.a_stored.scales.as<float>()[work.group] *
                     problem_.b_stored.scales.as<float>()[work.group];
    }
    Operand<false> a = a_in(ring_.stage), b = b_in(ring_.stage);
    shared_.filled[ring_.stage].wait(ring_.lap);
    for (int done = 0; done < work.depth; done += K::kStepDepth) {
      const Ring now = ring_;
      start_products(part, a, b);
      const Scales scales = scales_in(now.stage, work.b_sum + done, tensor_scale);
      ring_.advance();
      const Ring next = done + K::kStepDepth < work.depth ? ring_ : now;
      if constexpr (K::kFetchesOld) accumulate_epilogue_.attend(work, done / K::kStepDepth, sums);
      if constexpr (kBothHalves) {
        wait_for_products<0>();
        promote<0>(part, scales, sums);
        start_products(part, a, b.plus(kHalfBytes));
      }
      a = a_in(next.stage), b = b_in(next.stage);
      shared_.filled[next.stage].wait(next.lap);
      wait_for_products<0>();
      if constexpr (!K::kColumnScales) release(now.stage);
      promote<kBothHalves>(part, scales, sums);
      if constexpr (K::kColumnScales) {
        __syncwarp();
        release(now.stage);
      }
    }
  }

  __device__ __forceinline__ void start_products(float (&part)[kBlock / 2], Operand<false> a,
                                                 Operand<false> b) const {
    pin(part);
    begin_products();
#pragma unroll
    for (int i = 0; i < 4; ++i) multiply<K::kDType>(part, a.quarter(i), b.quarter(i), i > 0);
    commit_products();
  }

  struct Scales {
    float2 rows, tiles;     // a thread's two rows of `a`, and the two halves of a weight
    const float2* columns;  // in a weight gradient, in place of `tiles`
    float tensors;          // the product of both, where there are no blocks
  };

  __device__ Scales scales_in(unsigned stage, unsigned sum, float tensors) const {
    const float* const rows = shared_.a_scales[stage] + warp_ * kWarpRows + lane() / 4;
    const float* const tiles = shared_.b_scales[stage] + sum / kBlock % kScalesALoad;
    return {K::kBlockwise ? float2{rows[0], rows[8]} : float2{},
            K::kTileScales ? float2{tiles[0], tiles[kScalesALoad]} : float2{},
            reinterpret_cast<const float2*>(shared_.b_scales[stage]) + lane() % 4, tensors};
  }

  template <int kHalf>
  __device__ __forceinline__ void promote(float (&part)[kBlock / 2], const Scales& scales,
                                          Sums& sums) const {
    pin(part);
    const float tile = kHalf ? scales.tiles.y : scales.tiles.x;
#pragma unroll
    for (int i = 0; i < kBlock / 2; ++i) {
      const int place = kHalf * kBlock / 2 + i;
      if constexpr (K::kBlockwise) {
        const float2 pair = K::kColumnScales ? scales.columns[place / 4 * 4] : float2{tile, tile};
        const float row = i & 2 ? scales.rows.y : scales.rows.x;
        sums[place] = fmaf(part[i], row * (i & 1 ? pair.y : pair.x), sums[place]);
      } else {
        sums[place] = fmaf(part[i], scales.tensors, sums[place]);
      }
    }
  }

  const Problem& problem_;
  Shared<K>& shared_;
  int warp_;
  AccumulateEpilogue<K::kBuffers> accumulate_epilogue_;
  Ring ring_;
};

}  // namespace te_backend::sm90
