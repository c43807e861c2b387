// The persistent kernel that all three passes share.
//
// A block takes a run of tokens of one head, which stay in shared memory, and streams past them the
// tiles of the other side that they meet. One warp copies, and each warpgroup computes 64 rows.
// Every result has one writer and a fixed order of sums, so each pass is deterministic.
#pragma once

#include "products.cuh"
#include "schedule.cuh"

namespace te_backend::attention {

constexpr int kWarpgroup = 128;

// How a pass is laid out on a multiprocessor. Three warpgroups hide more latency than two, but each
// thread then has 160 registers, not 240.
template <int Width, int Warpgroups, int Step, bool Overlaps>
struct Plan {
  static constexpr int kWidth = Width, kWarpgroups = Warpgroups;
  static constexpr int kStep = Step;  // the tokens of a streamed tile
  // Whether a step's last products run under the next step's start, which takes more registers.
  static constexpr bool kOverlaps = Overlaps;
  static constexpr int kRows = Warpgroups * kPanel, kComputing = Warpgroups * kWarpgroup;
};

// What a thread's two rows meet.
struct Rows {
  int2 ranges[2];

  __device__ Rows(const Side& side, const Work& work)
      : ranges{side.range(token_of(work, 0)), side.range(token_of(work, 1))} {}

  template <int N>
  __device__ void mask(float (&scores)[N], int start) const {
    if (!__any_sync(kWholeWarp, start < ranges[1].x || start + 2 * N > ranges[0].y)) return;
    start += first_column();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int2 range = ranges[row_of(i)];
      if (column_of(i) < range.x - start || column_of(i) >= range.y - start) scores[i] = -INFINITY;
    }
  }
};

template <int kSlots>
struct Cursor {
  unsigned slot = 0, parity = 0;

  __device__ unsigned previous() const { return (slot ? slot : kSlots) - 1; }
  __device__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
};

template <typename Pass>
struct Shared {
  using Resident = typename Pass::Resident;
  using Stage = typename Pass::Stage;
  static constexpr int kBytes = 226 * 1024;
  static constexpr int kResidents = 2 * sizeof(Resident) + 4 * sizeof(Stage) <= kBytes ? 2 : 1;
  static constexpr int kStages =
      kResidents * sizeof(Resident) + 6 * sizeof(Stage) <= kBytes ? 6 : 4;

  Resident residents[kResidents];
  Stage stages[kStages];
  Work works[kResidents];
  Barrier resident_full[kResidents], resident_empty[kResidents], full[kStages], empty[kStages];
};

// Copies the tile that begins at `token` of a head that has so many `tokens`.
template <int kWidth>
__device__ __forceinline__ void load_tile(void* to, int count, Address copy, int head, int tokens,
                                          int token, Barrier& barrier) {
  const int64_t start = (int64_t{head} * padded(tokens) + token) * kWidth;
  sm90::load(to, copy.as<uint8_t>() + start, count * kWidth, barrier);
}

// Whether this is the one lane of a converged warp that acts for it.
__device__ __forceinline__ bool is_elected() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <typename Pass>
__device__ Work next_work(const Pass& pass) {
  const Fp8Attention& problem = pass.problem;
  int number = 0;
  if (threadIdx.x % 32 == 0) number = atomicAdd(pass.schedule.counter, 1);
  Work work =
      pass.schedule.template work<Pass::kRows, Pass::kStep>(__shfl_sync(kWholeWarp, number, 0));
  if (work.head < 0) return work;
  work.group = work.head / (pass.schedule.heads / (problem.batch * problem.groups));
  // A factor of zero would turn a masked score into NaN.
  const float of_query = problem.scale * kLog2E * unscale_of(problem, kQuery, work.group);
  work.factor = larger(of_query * unscale_of(problem, kKey, work.group), 1e-30f);
  pass.set_unscales(work);
  return work;
}

// A whole warp runs this, so that its addresses stay in uniform registers.
template <typename Pass>
__device__ void copy_tiles(const Pass& pass, Shared<Pass>& shared) {
  Cursor<Shared<Pass>::kStages> stage;
  for (Cursor<Shared<Pass>::kResidents> resident;; resident.advance()) {
    const Work work = next_work(pass);
    const auto copy_stage = [&](int tile, int head) {
      shared.empty[stage.slot].wait(stage.parity ^ 1);
      Barrier& full = shared.full[stage.slot];
      if (is_elected()) pass.load(shared.stages[stage.slot], work, tile, head, full);
      stage.advance();
    };
    if (work.head >= 0) copy_stage(0, 0);  // This need not wait for earlier work to end.
    shared.resident_empty[resident.slot].wait(resident.parity ^ 1);
    if (is_elected()) {
      shared.works[resident.slot] = work;
      Barrier& full = shared.resident_full[resident.slot];
      if (work.head < 0) {
        full.arrive_expecting(0);
      } else {  // Rows past the end keep what they held, which reaches no result that is written.
        pass.load(shared.residents[resident.slot], work, round_up(work.end - work.row, kPanel),
                  full);
      }
    }
    if (work.head < 0) return;
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile) {
#pragma unroll 1
      for (int head = tile == 0; head < pass.heads_each; ++head) copy_stage(tile, head);
    }
  }
}

// A computing thread. `Pass::Sums` holds a piece of work's state, and does each step's arithmetic:
//   multiply_scores  starts the products of rows; with overlap, it commits those that `begin` needs
//   prepare          runs under them
//   begin, finish    turn their results into FP8 operands; `begin` may run under other products
//   multiply, add    start the products with columns, and take in their results
//   end_step         follows every `add` but the last
template <typename Pass>
class Worker {
  using Sums = typename Pass::Sums;

 public:
  __device__ Worker(const Pass& pass, Shared<Pass>& shared, int warpgroup)
      : pass_(pass), shared_(shared), warpgroup_(warpgroup) {}

  __device__ void run() {
    for (;; resident_.advance()) {
      shared_.resident_full[resident_.slot].wait(resident_.parity);
      const Work work = shared_.works[resident_.slot];
      if (work.head < 0) break;
      compute(work);
    }
  }

 private:
  __device__ void compute(const Work& work) {
    Sums sums(pass_, work);
    const int count = work.tiles * pass_.heads_each;
    if constexpr (Pass::kOverlaps) {
      shared_.full[stage_.slot].wait(stage_.parity);
      step<false>(sums, 0, count);
#pragma unroll 1
      for (int index = 1; index < count; ++index) step<true>(sums, index, count);
    } else {
#pragma unroll 1
      for (int index = 0;; ++index) {
        shared_.full[stage_.slot].wait(stage_.parity);
        step<false>(sums, index, count);
        if (index + 1 == count) break;
        add_last(sums, index);
        sums.end_step(pass_, index + 1);
      }
    }
    // Reading the work again spares registers for what only its end needs.
    const Work done = shared_.works[resident_.slot];
    arrive(shared_.resident_empty[resident_.slot]);
    add_last(sums, count - 1);
    sums.write(pass_, done, count);
  }

  template <bool kAddsPrevious>
  __device__ void step(Sums& sums, int index, int count) {
    const auto& stage = shared_.stages[stage_.slot];
    typename Sums::Scores scores;
    typename Sums::Part part;
    begin_products();
    sums.multiply_scores(scores, shared_.residents[resident_.slot], warpgroup_, stage);
    if constexpr (kAddsPrevious) sums.multiply(part, shared_.stages[stage_.previous()], index - 1);
    commit_products();
    sums.prepare(scores, stage);
    wait_for_products<Pass::kOverlaps>();
    sums.begin(pass_, scores);
    if constexpr (Pass::kOverlaps) {
      // Its branch also keeps the compiler from moving the wait below ahead of the work above.
      auto next = stage_;
      if (index + 1 < count) next.advance();
      shared_.full[next.slot].wait(next.parity);
      wait_for_products<0>();
    }
    if constexpr (kAddsPrevious) release_previous(), sums.add(part);
    sums.finish(scores, stage);
    if constexpr (kAddsPrevious) sums.end_step(pass_, index);
    stage_.advance();
  }

  __device__ void add_last(Sums& sums, int index) {
    typename Sums::Part part;
    begin_products(), sums.multiply(part, shared_.stages[stage_.previous()], index);
    commit_products(), wait_for_products<0>();
    release_previous(), sums.add(part);
  }

  // Each thread answers for its own reads. For those of the tensor cores, one lane is enough.
  __device__ void release_previous() {
    if (Pass::kThreadsReadStages || is_elected()) arrive(shared_.empty[stage_.previous()]);
  }
  __device__ static void arrive(Barrier& barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier.address()) : "memory");
  }

  const Pass& pass_;
  Shared<Pass>& shared_;
  const int warpgroup_;
  Cursor<Shared<Pass>::kStages> stage_;
  Cursor<Shared<Pass>::kResidents> resident_;
};

template <typename Pass>
__global__ void __launch_bounds__(Pass::kComputing + kWarpgroup, 1)
    attention_kernel(const __grid_constant__ Pass pass) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<Pass>*>(memory);
  constexpr int kWarps = Pass::kComputing / 32;
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.resident_full) barrier.reset(1);
    for (Barrier& barrier : shared.resident_empty) barrier.reset(Pass::kComputing);
    for (Barrier& barrier : shared.full) barrier.reset(1);
    constexpr int kReaders = Pass::kThreadsReadStages ? Pass::kComputing : kWarps;
    for (Barrier& barrier : shared.empty) barrier.reset(kReaders);
  }
  __syncthreads();
  wait_for_earlier_kernels();
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  constexpr bool kHasTwo = Pass::kWarpgroups == 2;
  if (warp >= kWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kHasTwo ? 24 : 32));
    if (warp == kWarps) copy_tiles(pass, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kHasTwo ? 240 : 160));
    Worker<Pass>(pass, shared, warp / 4).run();
  }
}

template <typename Pass>
void run(DeviceStream stream, Pass pass) {
  int multiprocessors;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, stream.device));
  check(cudaFuncSetAttribute(attention_kernel<Pass>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             sizeof(Shared<Pass>)));
  pass.schedule.divide(Pass::kRows, multiprocessors);
  const int blocks = std::min(multiprocessors, pass.schedule.heads * pass.schedule.blocks);
  launch(stream, attention_kernel<Pass>, blocks, Pass::kComputing + kWarpgroup,
         sizeof(Shared<Pass>), pass);
}

}  // namespace te_backend::attention
