// The grouped GEMM: one block an SM, for the whole launch. One thread feeds a ring of stages in
// shared memory, and two warpgroups each multiply 64 rows of what arrives.
#include "accumulate_epilogue.cuh"
#include "output.cuh"
#include "tensor_map.h"
#include "tile_queue.cuh"

namespace te_backend::sm90 {
namespace {

constexpr int kWarpgroup = 128, kMultiplyingWarps = 8, kThreads = 3 * kWarpgroup;
constexpr int kHalfBytes = kBlock * kLineBytes;  // of a stage's `a`, and of each half of its `b`
constexpr int kStages = 4, kTransposedBoxRows = 64;
constexpr int kScalesALoad = 4;  // the least that the copy engine moves

// Adding to a 16-bit gradient has kernels of its own, since the others have no register to spare.
enum class Pass { kForward, kInputGrad, kWeightGrad, kAddTo16Bits };

// FP8 operands always come with lines along the sum, so their input gradient is a kForward.
template <DType kA, Pass kPass, bool kBlockwise_>
struct Kind {
  static constexpr DType kDType = kA;
  static constexpr bool kFp8 = kA == DType::kE4M3 || kA == DType::kE5M2;
  static constexpr bool kAddsTo16Bits = kPass == Pass::kAddTo16Bits, kBlockwise = kBlockwise_;
  static constexpr bool kWeightGrad = kPass == Pass::kWeightGrad || kAddsTo16Bits;
  static constexpr bool kTransposedA = !kFp8 && kWeightGrad;
  static constexpr bool kTransposedB = !kFp8 && kPass != Pass::kForward;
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

template <typename K, typename Tiles, typename Function>
__device__ __forceinline__ void for_each_tile(const Problem& problem, Tiles tiles,
                                              Function function) {
  const WorkFinder<K::kWeightGrad, K::kFp8> finder(problem, rank_in_cluster());
  for (TilePair pair = tiles.next(); pair.exists; pair = tiles.next()) {
    const Work work = finder.of(pair);
    if (work.depth > 0 || !problem.accumulate) function(work);
  }
}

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
                                                 unsigned sum, Barrier& filled) {
  constexpr unsigned kRun = kScalesALoad * kBlock;
  const unsigned stride = (weights.cols + kRun - 1) / kRun * kScalesALoad;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned tile_row = unsigned(min(row + half * kBlock, weights.rows - 1)) / kBlock;
    load(to + half * kScalesALoad,
         element(weights.scales.as<float>(), tile_row, stride, sum / kRun * kScalesALoad),
         kScalesALoad * sizeof(float), filled);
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
        const int a_scale_bytes =
            K::kBlockwise ? scale_bytes(problem.a_stored, work.a_row, kTileRows) : 0;
        const int b_scale_bytes = K::kColumnScales
                                      ? scale_bytes(problem.b_stored, work.b_row, kTileCols)
                                  : K::kTileScales ? sizeof shared.b_scales[0]
                                                   : 0;

        for (int done = 0; done < work.depth; done += K::kStepDepth, ring.advance()) {
          const int left = work.depth - done, stage = ring.stage;
          Barrier& filled = shared.filled[stage];
          shared.freed[stage].wait(ring.lap ^ 1);
          filled.arrive_expecting(3 * kHalfBytes + a_scale_bytes + b_scale_bytes);
          load_half<K, K::kTransposedA>(shared.a[stage], &problem.a, work.a_row, work.a_sum + done,
                                        left, filled, false);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            if (work.shares_b && half != rank_in_cluster()) continue;
            load_half<K, K::kTransposedB>(shared.b[stage][half], b, work.b_row + half * kBlock,
                                          work.b_sum + done, left, filled, work.shares_b);
          }
          const auto load_scales = [&](float* to, const GemmMatrix& matrix, int row, int bytes) {
            const int block = (work.a_sum + done) / kBlock;
            if (bytes)
              load(to, element(matrix.scales.as<float>(), block, matrix.rows, row), bytes, filled);
          };
          load_scales(shared.a_scales[stage], problem.a_stored, work.a_row, a_scale_bytes);
          if constexpr (K::kTileScales) {
            load_tile_scales(shared.b_scales[stage], problem.b_stored, work.b_row,
                             work.b_sum + done, filled);
          } else {
            load_scales(shared.b_scales[stage], problem.b_stored, work.b_row, b_scale_bytes);
          }
        }
      });
}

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
      if constexpr (K::kFp8) {
        sum_fp8(work, sums);
      } else {
        sum_plain(work, sums);
      }
    }
    if (work.owner < 0) {
      for (float& sum : sums) sum = work.owner == kSpare ? 0 : NAN;
    }
  }

 private:
  __device__ Operand<K::kTransposedA> a_in(unsigned stage) const {
    const uint8_t* const own_rows = shared_.a[0] + warp_ / 4 * kHalfBytes / 2;
    return Operand<K::kTransposedA>(own_rows).plus(stage * sizeof shared_.a[0]);
  }

  __device__ Operand<K::kTransposedB> b_in(unsigned stage) const {
    return Operand<K::kTransposedB>(shared_.b[0]).plus(stage * sizeof shared_.b[0]);
  }

  // Both blocks' feeders write into a stage, so both must hear of it.
  __device__ void release(unsigned stage) const {
    if (lane() < kClusterBlocks) shared_.freed[stage].arrive_in(lane());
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
      wait_for_products<0>();
      promote<0>(part, scales, sums);

      start_products(part, a, b.plus(kHalfBytes));
      a = a_in(next.stage), b = b_in(next.stage);
      shared_.filled[next.stage].wait(next.lap);
      wait_for_products<0>();
      if constexpr (!K::kColumnScales) release(now.stage);
      promote<1>(part, scales, sums);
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

template <typename K>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // Shuffles show the compiler that a warp agrees on a value, and stop it from deriving it anew.
  const unsigned start = __shfl_sync(kWholeWarp, shared_address(memory), 0);
  auto& shared = *static_cast<Shared<K>*>(__cvta_shared_to_generic(start));
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].reset(1);
    shared.freed[threadIdx.x].reset(kClusterBlocks * kMultiplyingWarps);
  }
  if (warp < kMultiplyingWarps && lane() < K::kBuffers) shared.fetched[warp][lane()].reset(1);
  if (threadIdx.x == 0) shared.mailbox.reset(kClusterBlocks * kMultiplyingWarps);
  sync_cluster();
  wait_for_earlier_kernels();

  if (warp >= kMultiplyingWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == kMultiplyingWarps * 32) feed(problem, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Multiplier<K> multiplier(problem, shared, warp);
    OutputWriter<K::kWeightGrad, K::kAddsTo16Bits, K::kBuffers> writer(
        problem, shared.chunks[warp], shared.fetched[warp][0], warp);
    for_each_tile<K>(problem, TileReader(shared.mailbox), [&](const Work& work) {
      Sums sums;
      writer.begin(work);
      multiplier.run(work, sums);
      writer.write(work, sums, multiplier.complete_chunks());
    });
    writer.end();
  }
  __syncwarp();
  sync_cluster();  // the other block may still arrive at this one's barriers
}

template <typename K>
void run(DeviceStream stream, const Problem& problem) {
  int sms;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, stream.device));
  check(cudaFuncSetAttribute(grouped_gemm_kernel<K>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             sizeof(Shared<K>)));
  launch(stream, grouped_gemm_kernel<K>, sms / kClusterBlocks * kClusterBlocks, kThreads,
         sizeof(Shared<K>), problem);
}

template <Pass kPass>
void run(DeviceStream stream, const Problem& problem, bool blockwise) {
  constexpr Pass kFp8Pass = kPass == Pass::kInputGrad ? Pass::kForward : kPass;
  dispatch(blockwise, [&](auto by_block) {
    constexpr bool kBlockwise = decltype(by_block)::value;
    switch (problem.a_stored.dtype) {
      case DType::kE4M3:
        return run<Kind<DType::kE4M3, kFp8Pass, kBlockwise>>(stream, problem);
      case DType::kE5M2:
        return run<Kind<DType::kE5M2, kFp8Pass, kBlockwise>>(stream, problem);
      case DType::kBFloat16:
        return run<Kind<DType::kBFloat16, kPass, false>>(stream, problem);
      case DType::kFloat16:
        return run<Kind<DType::kFloat16, kPass, false>>(stream, problem);
      default:
        throw std::invalid_argument("the grouped GEMM reads FP8, BF16 or FP16");
    }
  });
}

Problem problem_of(Groups groups, const GemmMatrix& a, const GemmMatrix& b,
                   const GemmMatrix& output, Address maps) {
  Problem problem{};
  problem.maps = maps.as<CUtensorMap>();
  problem.groups = groups;
  problem.a_stored = a, problem.b_stored = b, problem.output_stored = output;
  return problem;
}

// Whether no two of these FP32 matrices overlap, as those of tied weights do.
bool are_apart(std::vector<Address> starts, const GemmMatrix& shape) {
  const size_t bytes = sizeof(float) * shape.rows * shape.cols;
  std::sort(starts.begin(), starts.end(), [](Address a, Address b) { return a.value < b.value; });
  const auto overlap = [&](Address a, Address b) { return b.value - a.value < bytes; };
  return std::adjacent_find(starts.begin(), starts.end(), overlap) == starts.end();
}

}  // namespace
}  // namespace te_backend::sm90

namespace te_backend {

void grouped_gemm(DeviceStream stream, Groups groups, GemmMatrix a, GemmMatrix b, bool blockwise,
                  const std::vector<Address>& weights, bool input_grad, Address bias,
                  GemmMatrix output, Address workspace) {
  using namespace sm90;
  const DeviceGuard guard(stream.device);
  Problem problem = problem_of(groups, a, b, output, workspace);
  problem.a = describe(a, kBlock);
  problem.output = describe(output, kWarpRows);
  problem.bias = bias;
  if (weights.empty()) {
    problem.b = describe(b, kBlock);
    (input_grad ? problem.b_cols_a_group : problem.b_rows_a_group) =
        (input_grad ? b.cols : b.rows) / groups.count;
  } else {
    describe_each(stream, describe(b, input_grad ? kTransposedBoxRows : kBlock), weights,
                  workspace);
  }
  (input_grad ? run<Pass::kInputGrad> : run<Pass::kForward>)(stream, problem, blockwise);
}

void grouped_weight_grad(DeviceStream stream, Groups groups, GemmMatrix grad, GemmMatrix input,
                         bool blockwise, GemmMatrix output, const std::vector<Address>& outputs,
                         bool accumulate, Address workspace) {
  using namespace sm90;
  const DeviceGuard guard(stream.device);
  Problem problem = problem_of(groups, grad, input, output, workspace);
  problem.a = grad.scales ? describe(grad, kBlock) : describe_ragged(grad, kTransposedBoxRows);
  problem.b = grad.scales ? describe(input, kBlock) : describe_ragged(input, kTransposedBoxRows);
  problem.accumulate = accumulate;
  problem.may_fetch_old =
      accumulate && output.dtype == DType::kFloat32 && are_apart(outputs, output);
  describe_each(stream, describe(output, kWarpRows), outputs, workspace);
  const bool adds_to_16_bits = accumulate && output.dtype != DType::kFloat32;
  (adds_to_16_bits ? run<Pass::kAddTo16Bits> : run<Pass::kWeightGrad>)(stream, problem, blockwise);
}

}  // namespace te_backend
