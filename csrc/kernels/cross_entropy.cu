// Cross entropy over one shard of the vocabulary: the softmax statistics and the logits' gradient.
#include <cfloat>

#include "tiles.cuh"

namespace te_backend {
namespace {

constexpr int kThreads = 256, kLanesInFlight = 4;

// A sum of exponentials, held as sum * exp(peak) so that it cannot overflow.
struct ExpSum {
  float peak = -FLT_MAX, sum = 0;

  __device__ void raise_peak(float candidate) {
    const float higher = fmaxf(peak, candidate);
    sum *= fast_exp2((peak - higher) * kLog2E);
    peak = higher;
  }
  template <int N>
  __device__ void add(const Floats<N>& values) {
    float highest = values.at[0];
    for (const float value : values.at) highest = fmaxf(highest, value);
    raise_peak(highest);
    for (const float value : values.at) sum += fast_exp2((value - peak) * kLog2E);
  }
  __device__ void merge(ExpSum other) {
    raise_peak(other.peak);
    other.raise_peak(peak);
    sum += other.sum;
  }
};

// statistics[0][row] is the logsumexp, and statistics[1][row] the label's logit or -Inf.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    softmax_statistics_kernel(const T* logits, int cols, const int64_t* labels, int64_t first_class,
                              float* statistics) {
  wait_for_earlier_kernels();
  const int64_t row = gridDim.x - 1 - blockIdx.x;
  logits += row * cols;
  ExpSum total;
  for (int col = threadIdx.x * N; col < cols; col += kLanesInFlight * kThreads * N) {
    Vector<T, N> lanes[kLanesInFlight];
#pragma unroll
    for (int i = 0; i < kLanesInFlight; ++i) {
      lanes[i] = load<N>(logits + min(col + i * kThreads * N, cols - N));
    }
#pragma unroll
    for (int i = 0; i < kLanesInFlight; ++i) {
      if (col + i * kThreads * N < cols) total.add(widen(lanes[i]));
    }
  }

  for (int step = 16; step > 0; step /= 2) {
    total.merge({__shfl_xor_sync(kWholeWarp, total.peak, step),
                 __shfl_xor_sync(kWholeWarp, total.sum, step)});
  }
  __shared__ float2 warps[kThreads / 32];
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = {total.peak, total.sum};
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kThreads / 32; ++warp) total.merge({warps[warp].x, warps[warp].y});
  const int64_t label = labels[row] - first_class;
  statistics[row] = total.peak + logf(total.sum);
  statistics[gridDim.x + row] =
      label >= 0 && label < cols ? static_cast<float>(logits[label]) : -INFINITY;
}

template <typename T>
struct LogitGradient : NumberedColumns {
  using Element = T;
  static constexpr int kOutputs = 1, kRowsInFlight = 4, kResidentBlocks = 3;
  template <int N>
  struct Inputs {
    Vector<T, N> logits;
    int64_t label;
    float logsumexp, grad_loss;
  };

  const T* logits;
  const int64_t* labels;
  const float *logsumexp, *grad_loss;
  int64_t first_class;
  int cols;

  template <int N>
  __device__ Inputs<N> fetch(unsigned col, unsigned row) const {
    return {load<N>(element(logits, row, cols, col)), labels[row], logsumexp[row], grad_loss[row]};
  }
  template <int N>
  __device__ void compute(unsigned col, const Inputs<N>& in, Vector<T, N> (&results)[1]) const {
    Floats<N> values = widen(in.logits);
    const int64_t distance = in.label - first_class - col;
    const int hit = distance >= 0 && distance < N ? distance : -1;
    const float weight = in.label < 0 ? 0 : in.grad_loss;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float probability = fast_exp2((values.at[i] - in.logsumexp) * kLog2E);
      values.at[i] = (i == hit ? probability - 1 : probability) * weight;
    }
    results[0] = narrow<T>(values);
  }
};

}  // namespace

void softmax_statistics(DeviceStream stream, Matrix shape, Address logits, Address labels,
                        int64_t first_class, Address statistics) {
  const DeviceGuard guard(stream.device);
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool whole = shape.cols % kLane == 0 && aligned(logits);
    const auto kernel =
        whole ? softmax_statistics_kernel<T, kLane> : softmax_statistics_kernel<T, 1>;
    launch(stream, kernel, shape.rows, kThreads, 0, logits.as<T>(), shape.cols,
           labels.as<int64_t>(), first_class, statistics.as<float>());
  });
}

void cross_entropy_backward(DeviceStream stream, Matrix shape, Address logits, Address labels,
                            int64_t first_class, Address logsumexp, Address grad_loss,
                            OutputPointers pointers) {
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const LogitGradient<T> producer{{},
                                    logits.as<T>(),
                                    labels.as<int64_t>(),
                                    logsumexp.as<float>(),
                                    grad_loss.as<float>(),
                                    first_class,
                                    shape.cols};
    produce(stream, shape, producer, {Output(pointers, shape.rows, shape.cols)}, aligned(logits));
  });
}

}  // namespace te_backend
