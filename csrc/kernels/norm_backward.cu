// The gradients of RMSNorm and LayerNorm, with the residual's gradient added in.
#include <cmath>

#include "norm.cuh"

namespace te_backend {
namespace {

template <typename T>
struct Arguments {
  const T *grad_output, *input, *grad_residual;
  T* grad_input;
  float *weight_sums, *bias_sums;  // [blocks, cols]
  Norm norm;
  RowShares shares;
  int rows, long_rows, cols;  // The long blocks take the first `long_rows` in turns.
  bool whole, warms_cache;
};

constexpr int kTurnsAhead = 2;
// A long block starts only once, so it takes a little more than two short ones.
constexpr double kLongShare = 1.03;

// Asks for a row that is read once. Registers hold too few rows to keep the memory busy.
template <typename T>
__device__ __forceinline__ void warm_cache(const Arguments<T>& args, unsigned row) {
#if __CUDA_ARCH__ >= 900
  const T* const matrix = threadIdx.x == 0   ? args.input
                          : threadIdx.x == 1 ? args.grad_output
                                             : args.grad_residual;
  if (threadIdx.x >= 3 || !matrix) return;
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :
               : "l"(element(matrix, row, args.cols, 0)), "r"(args.cols * int{sizeof(T)}),
                 "l"(policy));
#endif
}

// Whether `bytes` of traffic leave a row in the cache, each half of which holds its own copy.
bool stays_in_cache(int device, int64_t bytes) {
  int cache;
  check(cudaDeviceGetAttribute(&cache, cudaDevAttrL2CacheSize, device));
  return bytes <= int64_t{cache} * 3 / 8;
}

// Adds up the block's teams in a fixed order, and writes one row of partial sums.
template <int kChunks>
__device__ __forceinline__ void write_sums(Floats<kLane> (&sums)[kChunks], float* output, int cols,
                                           bool whole) {
  __shared__ Floats<kLane> exchange[kLargestTeam];
  constexpr int kUnroll = unrolled(kChunks);
#pragma unroll kUnroll
  for (int c = 0; c < kChunks; ++c) {
    __syncthreads();
    exchange[threadIdx.y * blockDim.x + threadIdx.x] = sums[c];
    __syncthreads();
    if (threadIdx.y > 0) continue;
#pragma unroll 1
    for (int team = 1; team < blockDim.y; ++team) {
      sums[c] = add(sums[c], exchange[team * blockDim.x + threadIdx.x]);
    }
    const int col = chunk_col(c);
    store_up_to(output + int64_t{blockIdx.x} * cols + col, sums[c], cols - col, whole);
  }
}

template <typename T, int kChunks, bool kCentered>
__global__ void __launch_bounds__(kLargestTeam)
    norm_backward_kernel(const __grid_constant__ Arguments<T> args) {
  wait_for_earlier_kernels();
  constexpr int kUnroll = unrolled(kChunks);
  const bool whole = kUnroll > 1 || args.whole;
  const RowShares shares = args.shares;
  const bool is_long = blockIdx.x < shares.long_blocks;
  const unsigned stride = (is_long ? shares.long_blocks : shares.short_blocks) * blockDim.y;
  const unsigned end = is_long ? args.long_rows : args.rows;
  unsigned row =
      (is_long ? blockIdx.x : blockIdx.x - shares.long_blocks) * blockDim.y + threadIdx.y;
  if (!is_long) row += args.long_rows;
  const auto warm = [&](unsigned row) {
    if (args.warms_cache && row < end) warm_cache(args, row);
  };
  struct Row {
    Vector<T, kLane> x[kChunks], dy[kChunks];
    float mean, rstd;
  };
  const auto fetch = [&](unsigned row) {
    const int cols = row < end ? args.cols : 0;
    Row in;
#pragma unroll kUnroll
    for (int c = 0; c < kChunks; ++c) {
      const int col = chunk_col(c);
      in.x[c] = load_up_to(element(args.input, row, args.cols, col), cols - col, whole);
      in.dy[c] = load_up_to(element(args.grad_output, row, args.cols, col), cols - col, whole);
    }
    in.mean = kCentered && cols ? args.norm.mean.template as<float>()[row] : 0;
    in.rstd = cols ? args.norm.rstd.template as<float>()[row] : 0;
    return in;
  };

  const float offset = args.norm.zero_centered, share = 1.f / args.cols;
  // Wider rows, or a bias's sums, leave no registers for loads that are not yet needed.
  constexpr bool kPrefetches = kChunks == 2 && !kCentered;
  Vector<T, kLane> weight[kChunks];
#pragma unroll kUnroll
  for (int c = 0; c < kChunks; ++c) {
    weight[c] = load_up_to(args.norm.weight.template as<T>() + chunk_col(c),
                           args.cols - chunk_col(c), whole);
  }
  Floats<kLane> weight_sums[kChunks] = {}, bias_sums[kChunks] = {};

  Row next = kPrefetches ? fetch(row) : Row{};
  for (int i = 1; i < kTurnsAhead; ++i) warm(row + i * stride);
  for (int turn = 0; row - threadIdx.y < end; row += stride, turn ^= 1) {
    warm(row + kTurnsAhead * stride);
    const Row in = kPrefetches ? next : fetch(row);
    const int cols = row < end ? args.cols : 0;
    Vector<T, kLane> residual[kChunks];
    const auto load_residual = [&] {
#pragma unroll kUnroll
      for (int c = 0; c < kChunks; ++c) {
        residual[c] = load_up_to(element(args.grad_residual, row, args.cols, chunk_col(c)),
                                 args.grad_residual ? cols - chunk_col(c) : 0, whole);
      }
    };
    if constexpr (kPrefetches) load_residual(), next = fetch(row + stride);

    Floats<1 + kCentered> sums{};  // of g * normalized and of g, where g = dy * gamma
#pragma unroll kUnroll
    for (int c = 0; c < kChunks; ++c) {
      const Floats<kLane> x = widen(in.x[c]), dy = widen(in.dy[c]), gamma = widen(weight[c]);
#pragma unroll
      for (int i = 0; i < kLane; ++i) {
        const float normalized = (x.at[i] - in.mean) * in.rstd;
        const float g = dy.at[i] * (gamma.at[i] + offset);
        sums.at[0] = fmaf(g, normalized, sums.at[0]);
        weight_sums[c].at[i] = fmaf(dy.at[i], normalized, weight_sums[c].at[i]);
        if constexpr (kCentered) {
          sums.at[1] += g;
          bias_sums[c].at[i] += dy.at[i];
        }
      }
    }
    if constexpr (!kPrefetches) load_residual();
    sums = team_sums(sums, turn);
    const float slope = sums.at[0] * share, shift = kCentered ? sums.at[kCentered] * share : 0;

#pragma unroll kUnroll
    for (int c = 0; c < kChunks; ++c) {
      const Floats<kLane> x = widen(in.x[c]), dy = widen(in.dy[c]), gamma = widen(weight[c]);
      Floats<kLane> dx;
#pragma unroll
      for (int i = 0; i < kLane; ++i) {
        const float normalized = (x.at[i] - in.mean) * in.rstd;
        const float g = dy.at[i] * (gamma.at[i] + offset);
        dx.at[i] = (fmaf(-normalized, slope, g) - shift) * in.rstd;
      }
      Vector<T, kLane> result = narrow<T>(dx);
      if (args.grad_residual) result = add(result, residual[c]);
      store_up_to(element(args.grad_input, row, args.cols, chunk_col(c)), result,
                  cols - chunk_col(c), whole);
    }
  }
  write_sums(weight_sums, args.weight_sums, args.cols, whole);
  if constexpr (kCentered) write_sums(bias_sums, args.bias_sums, args.cols, whole);
}

}  // namespace

void norm_backward(DeviceStream stream, Matrix shape, Address grad_output, Address input,
                   Address grad_residual, Norm norm, Address grad_input, RowShares shares,
                   Address weight_sums, Address bias_sums) {
  const DeviceGuard guard(stream.device);
  const bool whole = shape.cols % kLane == 0 && aligned(grad_output, input, grad_residual,
                                                        norm.weight, weight_sums, bias_sums);
  const Teams<2> teams(shape.cols, whole);
  const int64_t rows_at_once = (shares.long_blocks + shares.short_blocks / 2) * teams.block.y;
  const int64_t turns = std::max<int64_t>(1, std::llround(kLongShare * shape.rows / rows_at_once));
  const int long_rows = std::min<int64_t>(shape.rows, turns * shares.long_blocks * teams.block.y);
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t turn_bytes = rows_at_once * shape.cols * sizeof(T) * (grad_residual ? 4 : 3);
    const Arguments<T> args{grad_output.as<T>(),
                            input.as<T>(),
                            grad_residual.as<T>(),
                            grad_input.as<T>(),
                            weight_sums.as<float>(),
                            bias_sums.as<float>(),
                            norm,
                            shares,
                            static_cast<int>(shape.rows),
                            long_rows,
                            shape.cols,
                            whole,
                            whole && stays_in_cache(stream.device, kTurnsAhead * turn_bytes)};
    teams.dispatch([&](auto chunks) {
      dispatch(static_cast<bool>(norm.mean), [&](auto centered) {
        const auto kernel =
            norm_backward_kernel<T, decltype(chunks)::value, decltype(centered)::value>;
        launch(stream, kernel, shares.long_blocks + shares.short_blocks, teams.block, 0, args);
      });
    });
  });
}

}  // namespace te_backend
