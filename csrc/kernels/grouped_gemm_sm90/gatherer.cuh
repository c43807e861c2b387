// Fills the stages' `a` from tokens that lie anywhere, which the copy engine cannot do.
//
// Three warps take the stages in turns, so that each can wait for its own copies. No stage is left
// out of those turns: a barrier's parity tells laps apart only for a warp that is under a lap
// behind.
#pragma once

#include "stages.cuh"

namespace te_backend::sm90 {

template <typename K>
__device__ __forceinline__ void gather_stage(const GemmMatrix& tokens, const int (&token_of)[4],
                                             int done, uint8_t* lines, float* scales) {
  constexpr int kSize = K::kFp8 ? 1 : 2;
  const unsigned pitch = tokens.cols * kSize, byte = lane() % 8 * 16, start = done * kSize + byte;
  const bool inside = start < pitch;
  const uint8_t* const first = tokens.data.as<uint8_t>() + (inside ? start : 0);
#pragma unroll
  for (int part = 0; part < 4; ++part) {
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const int row = i + lane() / 8;
      const unsigned token = __shfl_sync(kWholeWarp, token_of[part], row);
      start_copy(swizzled(lines, part * 32 + row, byte), element(first, token, pitch, 0), inside);
    }
    if constexpr (K::kBlockwise) {
      start_copy(scales + part * 32 + lane(),
                 element(tokens.scales.as<float>(), done / kBlock, tokens.rows, token_of[part]));
    }
  }
}

template <typename K>
__device__ __forceinline__ void gather(const Problem& problem, Shared<K>& shared, int turn) {
  static_assert(kGatheringWarps <= kStages);
  Ring ring;
  for_each_tile<K>(problem, TileReader(shared.mailbox), [&](const Work& work) {
    int token_of[4];  // Rows past the group's end repeat some token, and are not stored.
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int row = part * 32 + lane();
      token_of[part] = row < work.rows ? problem.token_of_row[work.row + row] : 0;
    }
    const int end = work.depth + input_stages<K>(problem, work) * K::kStepDepth;
    for (int done = 0; done < end; done += K::kStepDepth, ring.advance()) {
      if (turn-- > 0) continue;
      turn = kGatheringWarps - 1;
      shared.freed[ring.stage].wait(ring.lap ^ 1);
      if (done < work.depth) {
        gather_stage<K>(problem.a_stored, token_of, done, shared.a[ring.stage],
                        shared.a_scales[ring.stage]);
        wait_for_copies();
        show_writes_to_copy_engine();  // The tensor cores read as it does.
      }
      __syncwarp();
      if (lane() == 0) shared.filled[ring.stage].arrive_expecting(0);
    }
  });
}

}  // namespace te_backend::sm90
