// The grouped GEMM: one block an SM, for the whole launch. One thread feeds a ring of stages in
// shared memory, and two warpgroups each multiply 64 rows of what arrives.
#pragma once

#include "feeder.cuh"
#include "gatherer.cuh"
#include "multiplier.cuh"
#include "output.cuh"
#include "tensor_map.h"

namespace te_backend::sm90 {

struct NoEpilogue {};

template <typename K, typename Epilogue>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Problem problem,
                        const __grid_constant__ Epilogue epilogue) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // Shuffles show the compiler that a warp agrees on a value, and stop it from deriving it anew.
  const unsigned start = __shfl_sync(kWholeWarp, shared_address(memory), 0);
  auto& shared = *static_cast<Shared<K>*>(__cvta_shared_to_generic(start));
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  const bool gathers = !K::kWeightGrad && problem.token_of_row;
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].reset(1 + gathers * 64);
    shared.freed[threadIdx.x].reset(kClusterBlocks * kMultiplyingWarps);
  }
  if (warp < kMultiplyingWarps && lane() < K::kBuffers) shared.fetched[warp][lane()].reset(1);
  if (threadIdx.x == 0) {
    shared.mailbox.reset(kClusterBlocks * (kMultiplyingWarps + gathers * kGatheringWarps));
  }
  sync_cluster();
  wait_for_earlier_kernels();

  if (warp >= kMultiplyingWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == kMultiplyingWarps * 32) feed(problem, shared);
    if constexpr (!K::kWeightGrad) {
      if (gathers && warp > kMultiplyingWarps + 1) gather(problem, shared, threadIdx.x % 64);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Multiplier<K> multiplier(problem, shared, warp);
    OutputWriter<K> writer(problem, shared.chunks[warp], shared.fetched[warp][0], warp);
    for_each_tile<K>(problem, TileReader(shared.mailbox), [&](const Work& work) {
      Sums sums;
      writer.begin(work);
      multiplier.run(work, sums);
      if constexpr (K::kDifferentiates) {
        epilogue.run(work, sums, warp, shared, multiplier);
      } else if constexpr (K::kActivates) {
        epilogue.run(work, sums, warp, shared.chunks[warp], writer);
      } else {
        writer.write(work, sums, multiplier.complete_chunks());
      }
    });
    writer.end();
  }
  __syncwarp();
  sync_cluster();  // the other block may still arrive at this one's barriers
}

template <typename K, typename Epilogue = NoEpilogue>
void run(DeviceStream stream, const Problem& problem, const Epilogue& epilogue = {}) {
  const auto kernel = grouped_gemm_kernel<K, Epilogue>;
  int sms;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, stream.device));
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<K>)));
  launch(stream, kernel, sms / kClusterBlocks * kClusterBlocks, kThreads, sizeof(Shared<K>),
         problem, epilogue);
}

inline Problem problem_of(Groups groups, const GemmMatrix& a, const GemmMatrix& b,
                          const GemmMatrix& output, Address maps) {
  Problem problem{};
  problem.maps = maps.as<CUtensorMap>();
  problem.groups = groups;
  problem.a_stored = a, problem.b_stored = b, problem.output_stored = output;
  return problem;
}

inline Problem problem_of(DeviceStream stream, const GroupedProduct& product,
                          const GemmMatrix& output) {
  const GemmMatrix& b = product.b;
  Problem problem = problem_of(product.groups, product.a, b, output, product.workspace);
  problem.a = describe(product.a, kBlock);
  problem.output = describe(output, kWarpRows);
  problem.bias = product.bias;
  problem.token_of_row = product.token_of_row.as<int>();
  if (product.weights.empty()) {
    problem.b = describe(b, kBlock);
    (product.input_grad ? problem.b_cols_a_group : problem.b_rows_a_group) =
        (product.input_grad ? b.cols : b.rows) / product.groups.count;
  } else {
    describe_each(stream, describe(b, product.input_grad ? kTransposedBoxRows : kBlock),
                  product.weights, product.workspace);
  }
  return problem;
}

}  // namespace te_backend::sm90
