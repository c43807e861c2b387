// The grouped GEMM: one block an SM, for the whole launch. One thread feeds a ring of stages in
// shared memory, and two warpgroups each multiply 64 rows of what arrives.
#include "output.cuh"
#include "tensor_map.h"

namespace te_backend::hopper {
namespace {

constexpr int kWarpgroup = 128, kMultiplyingWarps = 8, kThreads = 3 * kWarpgroup;
constexpr int kHalfBytes = kBlock * kLineBytes;  // of a stage's `a`, and of each half of its `b`
constexpr int kTransposedBoxRows = 64;

enum class Pass { kForward, kInputGrad, kWeightGrad };

// FP8 operands always come with lines along the sum, so their input gradient is a kForward.
template <DType kA, Pass kPass, bool kBlockwise_, int kStages_ = 4, int kBuffers_ = 2>
struct Kind {
  static constexpr DType kDType = kA;
  static constexpr bool kFp8 = kA == DType::kE4M3 || kA == DType::kE5M2;
  static constexpr bool kWeightGrad = kPass == Pass::kWeightGrad, kBlockwise = kBlockwise_;
  static constexpr bool kTransposedA = !kFp8 && kWeightGrad;
  static constexpr bool kTransposedB = !kFp8 && kPass != Pass::kForward;
  static constexpr bool kColumnScales = kBlockwise && kWeightGrad;  // else one for each half of `b`
  static constexpr int kStepDepth = kFp8 ? kLineBytes : kLineBytes / 2;
  static constexpr int kStages = kStages_, kBuffers = kBuffers_;
  using Writer = OutputWriter<kWeightGrad, kBuffers>;
};

template <typename K>
struct Shared {
  uint8_t a[K::kStages][kHalfBytes], b[K::kStages][2][kHalfBytes];
  typename K::Writer::Buffers outgoing[kMultiplyingWarps];
  float a_scales[K::kStages][kTileRows], b_scales[K::kStages][K::kColumnScales ? kTileCols : 4];
  Barrier filled[K::kStages], freed[K::kStages];
};

template <int kStages>
struct Ring {
  unsigned stage = 0, lap = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }
};

template <typename K, typename Function>
__device__ __forceinline__ void for_each_tile(const Problem& problem, Function function) {
  const Schedule<K::kWeightGrad, K::kFp8> schedule(problem, rank_in_cluster());
  for (unsigned index = blockIdx.x / kClusterBlocks; index < schedule.size();
       index += gridDim.x / kClusterBlocks) {
    const Work work = schedule.at(index);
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

template <typename K>
__device__ __forceinline__ void feed(const Problem& problem, Shared<K>& shared) {
  Ring<K::kStages> ring;
  const CUtensorMap* b = &problem.b;
  for_each_tile<K>(problem, [&](const Work& work) {
    if (!K::kFp8 && !K::kWeightGrad && b != problem.maps + work.group) {
      acquire(b = problem.maps + work.group);
    }
    const auto scale_bytes = [](const Stored& matrix, int row, int most) {
      return max(min(matrix.rows - row, most), 0) * int{sizeof(float)};
    };
    const int a_scale_bytes =
        K::kBlockwise ? scale_bytes(problem.a_stored, work.a_row, kTileRows) : 0;
    const int b_scale_bytes =
        K::kColumnScales ? scale_bytes(problem.b_stored, work.b_row, kTileCols) : 0;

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
      const auto load_scales = [&](float* to, const Stored& matrix, int row, int bytes) {
        const int block = (work.a_sum + done) / kBlock;
        if (bytes)
          load(to, element(matrix.scales.as<float>(), block, matrix.rows, row), bytes, filled);
      };
      load_scales(shared.a_scales[stage], problem.a_stored, work.a_row, a_scale_bytes);
      load_scales(shared.b_scales[stage], problem.b_stored, work.b_row, b_scale_bytes);
    }
  });
}

template <typename K>
class Multiplier {
 public:
  __device__ Multiplier(const Problem& problem, Shared<K>& shared, int warp)
      : problem_(problem), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run(const Work& work, Sums& sums) {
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
  __device__ const uint8_t* own_rows_of_a() const {
    return shared_.a[ring_.stage] + warp_ / 4 * kHalfBytes / 2;
  }

  // Both blocks' feeders write into a stage, so both must hear of it.
  __device__ void release(unsigned stage) const {
    if (threadIdx.x % 32 < kClusterBlocks) shared_.freed[stage].arrive_in(threadIdx.x % 32);
  }

  __device__ __forceinline__ void sum_plain(const Work& work, Sums& sums) {
    unsigned previous = 0;
    pin(sums);
    for (int done = 0; done < work.depth; done += K::kStepDepth, ring_.advance()) {
      shared_.filled[ring_.stage].wait(ring_.lap);
      const Operand<K::kTransposedA> a(own_rows_of_a());
      const Operand<K::kTransposedB> b(shared_.b[ring_.stage]);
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
  // one warpgroup does that, the other has the tensor cores.
  __device__ __forceinline__ void sum_fp8(const Work& work, Sums& sums) {
    const int lane = threadIdx.x % 32;
    float part[kBlock / 2], tensor_scale = 1;
    float2 next_tile_scales = tile_scales(work, 0);
    if constexpr (!K::kBlockwise) {
      tensor_scale = problem_.a_stored.scales.as<float>()[work.group] *
                     problem_.b_stored.scales.as<float>()[work.group];
    }
    for (int done = 0; done < work.depth; done += K::kStepDepth, ring_.advance()) {
      const float2 b_tiles = next_tile_scales;
      if (done + K::kStepDepth < work.depth)
        next_tile_scales = tile_scales(work, done + K::kStepDepth);
      const int stage = ring_.stage;
      shared_.filled[stage].wait(ring_.lap);
      const float* const row_scales = shared_.a_scales[stage] + warp_ * kWarpRows + lane / 4;
      const float2 rows = K::kBlockwise ? float2{row_scales[0], row_scales[8]} : float2{};
      const Operand<false> a(own_rows_of_a());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Operand<false> b(shared_.b[stage][half]);
        pin(part);
        begin_products();
#pragma unroll
        for (int i = 0; i < 4; ++i) multiply<K::kDType>(part, a.quarter(i), b.quarter(i), i > 0);
        commit_products();
        wait_for_products<0>();
        pin(part);
        if (half == 1 && !K::kColumnScales) release(stage);

        const float tile = half ? b_tiles.y : b_tiles.x;
        const auto columns =
            reinterpret_cast<const float2*>(shared_.b_scales[stage] + half * kBlock);
#pragma unroll
        for (int i = 0; i < kBlock / 2; ++i) {
          float& sum = sums[half * kBlock / 2 + i];
          if constexpr (K::kBlockwise) {
            const float2 pair =
                K::kColumnScales ? columns[i / 4 * 4 + lane % 4] : float2{tile, tile};
            sum = fmaf(part[i], (i & 2 ? rows.y : rows.x) * (i & 1 ? pair.y : pair.x), sum);
          } else {
            sum += part[i];
          }
        }
      }
      if constexpr (K::kColumnScales) {
        __syncwarp();
        release(stage);
      }
    }
    if constexpr (!K::kBlockwise) {
      for (float& sum : sums) sum *= tensor_scale;
    }
  }

  // The scales of the two 128 x 128 tiles of a weight that a step reads.
  __device__ float2 tile_scales(const Work& work, int done) const {
    if (!K::kBlockwise || K::kColumnScales) return {};
    const Stored& b = problem_.b_stored;
    const auto of = [&](unsigned row) {
      const unsigned stride = (b.cols + 4u * kBlock - 1) / (4 * kBlock) * 4;
      return __ldg(element(b.scales.as<float>(), min(row, b.rows - 1) / kBlock, stride,
                           unsigned(work.b_sum + done) / kBlock));
    };
    return {of(work.b_row), of(work.b_row + kBlock)};
  }

  const Problem& problem_;
  Shared<K>& shared_;
  int warp_;
  Ring<K::kStages> ring_;
};

template <typename K>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<K>*>(memory);
  // The shuffle shows the compiler that a warp agrees on this.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (threadIdx.x < K::kStages) {
    shared.filled[threadIdx.x].reset(1);
    shared.freed[threadIdx.x].reset(kClusterBlocks * kMultiplyingWarps);
  }
  sync_cluster();
  wait_for_earlier_kernels();

  if (warp >= kMultiplyingWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == kMultiplyingWarps * 32) feed(problem, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Multiplier<K> multiplier(problem, shared, warp);
    typename K::Writer writer(problem, shared.outgoing[warp], warp);
    for_each_tile<K>(problem, [&](const Work& work) {
      Sums sums;
      writer.begin(work);
      multiplier.run(work, sums);
      writer.write(work, sums);
    });
    writer.end();
  }
  __syncwarp();
  sync_cluster();  // the other block may still arrive at this one's barriers
}

template <typename K>
void run(Queue queue, const Problem& problem) {
  int sms;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, queue.device));
  check(cudaFuncSetAttribute(grouped_gemm_kernel<K>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             sizeof(Shared<K>)));
  launch(queue, grouped_gemm_kernel<K>, sms / kClusterBlocks * kClusterBlocks, kThreads,
         sizeof(Shared<K>), problem);
}

template <DType kA, Pass kPass, bool kBlockwise>
void run_variant(Queue queue, Problem problem) {
  const char* text = getenv("VARIANT");
  problem.variant = text ? atoi(text) : 0;
  constexpr bool kTight = kBlockwise && kPass == Pass::kWeightGrad;
  if (problem.variant & 2) return run<Kind<kA, kPass, kBlockwise, 3, 4>>(queue, problem);
  run<Kind<kA, kPass, kBlockwise, 4, kTight ? 1 : 2>>(queue, problem);
}

template <Pass kPass>
void run(Queue queue, const Problem& problem, bool blockwise) {
  constexpr Pass kFp8Pass = kPass == Pass::kInputGrad ? Pass::kForward : kPass;
  dispatch(blockwise, [&](auto by_block) {
    constexpr bool kBlockwise = decltype(by_block)::value;
    switch (problem.a_stored.dtype) {
      case DType::kE4M3:
        return run_variant<DType::kE4M3, kFp8Pass, kBlockwise>(queue, problem);
      case DType::kE5M2:
        return run_variant<DType::kE5M2, kFp8Pass, kBlockwise>(queue, problem);
      case DType::kBFloat16:
        return run_variant<DType::kBFloat16, kPass, false>(queue, problem);
      case DType::kFloat16:
        return run_variant<DType::kFloat16, kPass, false>(queue, problem);
      default:
        throw std::invalid_argument("the grouped GEMM reads FP8, BF16 or FP16");
    }
  });
}

Problem problem_of(Groups groups, const Stored& a, const Stored& b, const Stored& output,
                   Address maps) {
  Problem problem{};
  problem.maps = maps.as<CUtensorMap>();
  problem.groups = groups;
  problem.a_stored = a, problem.b_stored = b, problem.output_stored = output;
  return problem;
}

}  // namespace
}  // namespace te_backend::hopper

namespace te_backend {

void grouped_gemm(Queue queue, Groups groups, Stored a, Stored b, bool blockwise,
                  const std::vector<Address>& weights, bool input_grad, Address bias, Stored output,
                  Address workspace) {
  using namespace hopper;
  const DeviceGuard guard(queue.device);
  Problem problem = problem_of(groups, a, b, output, workspace);
  problem.a = describe(a, kBlock);
  problem.output = describe(output, kWarpRows);
  problem.bias = bias;
  if (weights.empty()) {
    problem.b = describe(b, kBlock);
    (input_grad ? problem.b_cols_a_group : problem.b_rows_a_group) =
        (input_grad ? b.cols : b.rows) / groups.count;
  } else {
    describe_each(queue, describe(b, input_grad ? kTransposedBoxRows : kBlock), weights, workspace);
  }
  (input_grad ? run<Pass::kInputGrad> : run<Pass::kForward>)(queue, problem, blockwise);
}

void grouped_weight_grad(Queue queue, Groups groups, Stored grad, Stored input, bool blockwise,
                         Stored output, const std::vector<Address>& outputs, bool accumulate,
                         Address workspace) {
  using namespace hopper;
  const DeviceGuard guard(queue.device);
  Problem problem = problem_of(groups, grad, input, output, workspace);
  problem.a = grad.scales ? describe(grad, kBlock) : describe_ragged(grad, kTransposedBoxRows);
  problem.b = grad.scales ? describe(input, kBlock) : describe_ragged(input, kTransposedBoxRows);
  problem.accumulate = accumulate;
  describe_each(queue, describe(output, kWarpRows), outputs, workspace);
  run<Pass::kWeightGrad>(queue, problem, blockwise);
}

}  // namespace te_backend
