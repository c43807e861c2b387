// The grouped GEMM: one block an SM, for the whole launch. One thread feeds a ring of stages in
// shared memory, and two warpgroups each multiply 64 rows of what arrives.
//
// It neither gathers rows nor applies the activation. An epilogue idles the tensor cores for about
// as long as the activation's own kernel runs, and gathered loads starve them in long sums.
#include "feeder.cuh"
#include "multiplier.cuh"
#include "output.cuh"
#include "tensor_map.h"

namespace te_backend::sm90 {
namespace {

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
