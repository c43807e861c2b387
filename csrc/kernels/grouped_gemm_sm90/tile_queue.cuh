// Deals a grouped GEMM's tiles to whichever cluster is ready for more.
//
// NCCL may hold any SM, so a cluster may start late, or only once all the work is done. One thread
// of each cluster draws numbers from a counter in global memory, and posts the tiles that they
// stand for to both blocks. Who multiplies a tile changes none of its bits.
#pragma once

#include "chunk.cuh"

namespace te_backend::sm90 {

// In each block's shared memory. It holds one pair until all readers in the cluster have seen it.
struct TileMailbox {
  TilePair pair;
  Barrier posted, read;  // only the first block's `read` is used

  // The feeders of the blocks after the first are readers too.
  __device__ void reset(int reading_warps) {
    posted.reset(1);
    read.reset(reading_warps + kClusterBlocks - 1);
  }
};

// Gives a whole warp its cluster's next pair.
class TileReader {
 public:
  __device__ explicit TileReader(TileMailbox& mailbox) : mailbox_(mailbox) {}

  __device__ TilePair next() {
    mailbox_.posted.wait(lap_);
    lap_ ^= 1;
    // The shuffles show that all lanes have read it, and let it stay in the warp's own registers.
    const auto agreed = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
    const TilePair own = mailbox_.pair;
    const TilePair pair{agreed(own.matrix), agreed(own.upper_tile), agreed(own.col),
                        agreed(own.exists)};
    if (lane() == 0) mailbox_.read.arrive_in(0);
    return pair;
  }

 private:
  TileMailbox& mailbox_;
  unsigned lap_ = 0;
};

// Does so for a block's feeder, which is one thread. The first block's feeder draws the pair. It
// has just started the last loads of a tile then, so the stages under way hide the draw.
template <bool kWeightGrad>
class TileDealer {
 public:
  __device__ TileDealer(const Problem& problem, TileMailbox& mailbox)
      : problem_(problem), mailbox_(mailbox) {}

  __device__ TilePair next() {
    const TilePair pair = rank_in_cluster() == 0 ? draw() : receive();
    lap_ ^= 1;
    return pair;
  }

 private:
  // Each cluster draws until it gets a number past the last pair. So the launch's last draw is
  // known, and wraps the counter around to zero for the next launch or replay.
  __device__ TilePair draw() const {
    const TileOrder<kWeightGrad> order(problem_);
    const unsigned last = order.size() + gridDim.x / kClusterBlocks - 1;
    const TilePair pair = order.at(atomicInc(tile_counter(problem_.groups), last));
    mailbox_.read.wait(lap_ ^ 1);
    for (int rank = 0; rank < kClusterBlocks; ++rank) {
      mailbox_.posted.send_to(rank, &mailbox_.pair,
                              {pair.matrix, pair.upper_tile, pair.col, pair.exists});
    }
    return pair;
  }

  __device__ TilePair receive() const {
    mailbox_.posted.wait(lap_);
    const TilePair pair = mailbox_.pair;
    mailbox_.read.arrive_in(0);
    return pair;
  }

  const Problem& problem_;
  TileMailbox& mailbox_;
  unsigned lap_ = 0;
};

}  // namespace te_backend::sm90
