// The kinds of grouped GEMM, and the ring of stages in shared memory that their warps share.
#pragma once

#include "tile_queue.cuh"

namespace te_backend::sm90 {

constexpr int kWarpgroup = 128, kMultiplyingWarps = 8, kThreads = 3 * kWarpgroup;
constexpr int kGatheringWarps = 2;               // the rest of the feeder's warpgroup
constexpr int kHalfBytes = kBlock * kLineBytes;  // of a stage's `a`, and of each half of its `b`
constexpr int kStages = 4, kTransposedBoxRows = 64;
constexpr int kScalesALoad = 4;  // the least that the copy engine moves

// Adding to a 16-bit gradient has kernels of its own, since the others have no register to spare.
enum class Pass {
  kForward,
  kInputGrad,
  kWeightGrad,
  kAddTo16Bits,
  kActivation,      // forward, then a gated activation
  kActivationGrad,  // the input gradient, then that of the activation before it
};

// FP8 operands always come with lines along the sum, so their input gradient is a kForward.
template <DType kA, Pass kPass, bool kBlockwise_>
struct Kind {
  static constexpr DType kDType = kA;
  static constexpr bool kFp8 = kA == DType::kE4M3 || kA == DType::kE5M2;
  static constexpr bool kAddsTo16Bits = kPass == Pass::kAddTo16Bits, kBlockwise = kBlockwise_;
  static constexpr bool kWeightGrad = kPass == Pass::kWeightGrad || kAddsTo16Bits;
  // A tile then holds 128 columns of the activation's argument, and the same of its factor.
  static constexpr bool kActivates = kPass == Pass::kActivation;
  static constexpr bool kDifferentiates = kPass == Pass::kActivationGrad;
  static constexpr bool kTransposedA = !kFp8 && kWeightGrad;
  static constexpr bool kTransposedB = !kFp8 && kPass != Pass::kForward && !kActivates;
  static constexpr bool kColumnScales = kBlockwise && kWeightGrad;
  static constexpr bool kTileScales = kBlockwise && !kWeightGrad;  // one for each half of `b`
  static constexpr int kStepDepth = kFp8 ? kLineBytes : kLineBytes / 2;
  static constexpr int kBuffers = kColumnScales ? 1 : 2;  // as shared memory allows
  // With one buffer, fetching gains nothing. Sums that are not FP8's are the tensor cores' own.
  static constexpr bool kFetchesOld = kFp8 && kPass == Pass::kWeightGrad && !kBlockwise;
};

template <typename K>
struct Shared {
  uint8_t a[kStages][kHalfBytes], b[kStages][2][kHalfBytes];
  Chunks<K::kBuffers> chunks[kMultiplyingWarps];
  float a_scales[kStages][kTileRows],
      b_scales[kStages][K::kColumnScales ? kTileCols : 2 * kScalesALoad];
  Barrier filled[kStages], freed[kStages], fetched[kMultiplyingWarps][K::kBuffers];
  TileMailbox mailbox;
};

struct Ring {
  unsigned stage = 0, lap = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }
};

// Whether the right half of a tile lies inside the output.
template <typename K>
__device__ __forceinline__ bool has_both_halves(const Problem& problem, const Work& work) {
  return K::kActivates || work.col + kBlock < problem.output_stored.cols;
}

// After a tile's last step, the ring brings the activation's input: a stage of its argument and one
// of its factor, for each half of the tile.
template <typename K>
__device__ __forceinline__ int input_stages(const Problem& problem, const Work& work) {
  return !K::kDifferentiates ? 0 : has_both_halves<K>(problem, work) ? 4 : 2;
}

template <typename K, typename Tiles, typename Function>
__device__ __forceinline__ void for_each_tile(const Problem& problem, Tiles tiles,
                                              Function function) {
  const WorkFinder<K::kWeightGrad, K::kFp8> finder(problem, rank_in_cluster());
  for (TilePair pair = tiles.next(); pair.exists; pair = tiles.next()) {
    const Work work = finder.of(pair);
    if (work.depth > 0 || !problem.accumulate) function(work);
  }
}

}  // namespace te_backend::sm90
