// Fills the stages' `a` from tokens that lie anywhere, which the copy engine cannot do.
//
// Three warps take the stages in turns, so that each can wait for its own copies. No stage is left
// out of those turns: a barrier's parity tells laps apart only for a warp that is under a lap
// behind.
#pragma once

#include "stages.cuh"

namespace te_backend::sm90 {

template <typename K>
__device__ __forceinline__ void gather(const Problem& problem, Shared<K>& shared, int thread) {
  constexpr int kSize = K::kFp8 ? 1 : 2, kRows = 16;
  const GemmMatrix& tokens = problem.a_stored;
  const unsigned pitch = tokens.cols * kSize, byte = thread % 8 * 16;
  Ring ring;
  for_each_tile<K>(problem, TileReader(shared.mailbox), [&](const Work& work) {
    const auto token = [&](int row) -> unsigned {
      return row < work.rows ? problem.token_of_row[work.row + row] : 0;
    };
    unsigned offsets[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) offsets[i] = token(i * 8 + thread / 8) * (pitch / 16);
    const unsigned scaled[] = {token(thread), token(thread + 64)};
    const int end = work.depth + input_stages<K>(problem, work) * K::kStepDepth;
    for (int done = 0; done < end; done += K::kStepDepth, ring.advance()) {
      shared.freed[ring.stage].wait(ring.lap ^ 1);
      if (done < work.depth) {
        const unsigned start = done * kSize + byte;
        const uint4* const first =
            reinterpret_cast<const uint4*>(tokens.data.as<uint8_t>() + (start < pitch ? start : 0));
        uint8_t* const to = swizzled(shared.a[ring.stage], thread / 8, byte);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          asm volatile("" : "+r"(offsets[i]));
          start_copy(to + i * 8 * kLineBytes, reinterpret_cast<const uint8_t*>(first + offsets[i]),
                     start < pitch);
        }
        if constexpr (K::kBlockwise) {
#pragma unroll
          for (int i = 0; i < 2; ++i)
            start_copy(shared.a_scales[ring.stage] + thread + 64 * i,
                       element(tokens.scales.as<float>(), done / kBlock, tokens.rows, scaled[i]));
        }
      }
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                       shared.filled[ring.stage].address())
                   : "memory");
    }
  });
  wait_for_copies();
}

}  // namespace te_backend::sm90
