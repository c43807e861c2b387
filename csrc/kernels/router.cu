// The router of a mixture of experts: scores, the group limit and top-k, and their gradient.
// A warp takes one token, and its lanes take the experts in turn.
#include "api.h"
#include "vector.cuh"

namespace te_backend {
namespace {

constexpr int kWarps = 4;

// Ranks order experts by their value, NaN above all, and equal values by the lower number.
using Rank = uint64_t;
constexpr Rank kAboveAll = ~Rank{0};

__device__ __forceinline__ Rank rank_of(float value, int number) {
  const unsigned bits = value != value ? 0x7fc00000u : __float_as_uint(value + 0.f);
  return Rank{bits >> 31 ? ~bits : bits | 0x80000000u} << 32 | ~static_cast<unsigned>(number);
}

__device__ __forceinline__ int number_of(Rank rank) { return ~static_cast<unsigned>(rank); }

struct Best {
  Rank lowest;
  float sum;
};

// Of the `k` largest among `count` values in shared memory. The whole warp calls this.
__device__ __forceinline__ Best best_of(const float* values, int count, int k) {
  Best best{kAboveAll, 0};
  for (int taken = 0; taken < k; ++taken) {
    Rank own = 0;
    for (int i = threadIdx.x; i < count; i += 32) {
      const Rank rank = rank_of(values[i], i);
      if (rank < best.lowest && rank > own) own = rank;
    }
    const unsigned own_high = own >> 32, high = __reduce_max_sync(kWholeWarp, own_high);
    const unsigned low = __reduce_max_sync(kWholeWarp, own_high == high ? unsigned(own) : 0u);
    best.lowest = Rank{high} << 32 | low;
    best.sum += values[number_of(best.lowest)];
  }
  return best;
}

// One token's scores. Those of the experts that `counts` names are made to add up to 1.
template <typename T>
struct Scores {
  const T* logits;
  bool sigmoid;
  float shift = 0, total = 1;

  __device__ float unnormalized(int expert) const {
    const float x = static_cast<float>(logits[expert]);
    return sigmoid ? 1 / (1 + expf(-x)) : expf(x - shift);
  }
  __device__ float operator()(int expert) const { return unnormalized(expert) / total; }

  template <typename Counts>
  __device__ void normalize(int experts, Counts counts) {
    if (!sigmoid) {
      shift = -INFINITY;
      for (int e = threadIdx.x; e < experts; e += 32) {
        if (counts(e)) shift = fmaxf(shift, static_cast<float>(logits[e]));
      }
      for (int step = 16; step > 0; step /= 2) {
        shift = fmaxf(shift, __shfl_xor_sync(kWholeWarp, shift, step));
      }
    }
    float sum = 0;
    for (int e = threadIdx.x; e < experts; e += 32) sum += counts(e) ? unnormalized(e) : 0;
    total = sum_across<32>(sum) + 1e-20f;  // Sigmoids may all be zero.
  }
};

// Leaves only the experts of the best groups in the running.
__device__ __forceinline__ void limit_groups(float* keys, float* group_scores, int experts,
                                             const Router& router) {
  const int size = experts / router.groups;
  for (int group = 0; group < router.groups; ++group) {
    const float sum = best_of(keys + group * size, size, router.top_k / router.top_groups).sum;
    if (threadIdx.x == 0) group_scores[group] = sum;
  }
  __syncwarp();
  const Rank lowest = best_of(group_scores, router.groups, router.top_groups).lowest;
  for (int e = threadIdx.x; e < experts; e += 32) {
    if (rank_of(group_scores[e / size], e / size) < lowest) keys[e] = -INFINITY;
  }
  __syncwarp();
}

template <typename T, typename Result>
__global__ void __launch_bounds__(32 * kWarps)
    forward_kernel(const T* logits, unsigned tokens, int experts, Router router, const float* bias,
                   Result* weights, bool* chosen, bool* chosen_copy) {
  wait_for_earlier_kernels();
  const unsigned token = blockIdx.x * kWarps + threadIdx.y;
  if (token >= tokens) return;
  extern __shared__ float shared_keys[];
  float* const keys = shared_keys + threadIdx.y * (experts + router.groups);

  Scores<T> scores{element(logits, token, experts, 0), router.sigmoid};
  const bool is_early = router.normalize == Normalize::kAll;
  if (is_early) scores.normalize(experts, [](int) { return true; });
  for (int e = threadIdx.x; e < experts; e += 32) {
    const float key = is_early || router.sigmoid ? scores(e) : static_cast<float>(scores.logits[e]);
    keys[e] = bias ? key + bias[e] : key;
  }
  __syncwarp();
  if (router.groups) limit_groups(keys, keys + experts, experts, router);
  const Rank lowest = best_of(keys, experts, router.top_k).lowest;
  const auto is_chosen = [&](int e) { return rank_of(keys[e], e) >= lowest; };
  if (router.normalize == Normalize::kChosen) scores.normalize(experts, is_chosen);

  for (int e = threadIdx.x; e < experts; e += 32) {
    const bool taken = is_chosen(e);
    const float weight = taken || router.keeps_all ? scores(e) * router.scale : 0;
    *element(weights, token, experts, e) = static_cast<Result>(weight);
    *element(chosen, token, experts, e) = *element(chosen_copy, token, experts, e) = taken;
  }
}

template <typename T, typename Result>
__global__ void __launch_bounds__(32 * kWarps)
    backward_kernel(const T* logits, unsigned tokens, int experts, Router router,
                    const bool* chosen, const Result* grad_weights, T* grad_logits) {
  wait_for_earlier_kernels();
  const unsigned token = blockIdx.x * kWarps + threadIdx.y;
  if (token >= tokens) return;
  const auto is_chosen = [&](int e) { return *element(chosen, token, experts, e); };
  const auto counts = [&](int e) { return router.normalize == Normalize::kAll || is_chosen(e); };
  const auto grad = [&](int e) {
    const float given = static_cast<float>(*element(grad_weights, token, experts, e));
    return router.keeps_all || is_chosen(e) ? given * router.scale : 0;
  };

  Scores<T> scores{element(logits, token, experts, 0), router.sigmoid};
  float mean = 0;
  if (router.normalize != Normalize::kNone) {
    scores.normalize(experts, counts);
    for (int e = threadIdx.x; e < experts; e += 32) mean += counts(e) ? grad(e) * scores(e) : 0;
    mean = sum_across<32>(mean);
  }
  for (int e = threadIdx.x; e < experts; e += 32) {
    const float slope = scores(e) * (router.sigmoid ? 1 - scores.unnormalized(e) : 1);
    const float result = counts(e) ? (grad(e) - mean) * slope : 0;
    *element(grad_logits, token, experts, e) = static_cast<T>(result);
  }
}

// Calls `function` with a value of the logits' type, and one of the weights'.
template <typename Function>
void dispatch_types(DType dtype, const Router& router, Function function) {
  dispatch(dtype,
           [&](auto zero) { router.keeps_all ? function(zero, 0.f) : function(zero, zero); });
}

constexpr int kSplitThreads = 256;

// Cuts off what BF16 cannot hold. Rounding could overflow.
__device__ __forceinline__ float leading_bits(float value) {
  return __uint_as_float(__float_as_uint(value) & 0xffff0000u);
}

__global__ void __launch_bounds__(kSplitThreads)
    split_kernel(const float* values, int64_t count, int cols, uint16_t* pieces) {
  wait_for_earlier_kernels();
  const int64_t index = int64_t{blockIdx.x} * kSplitThreads + threadIdx.x;
  if (index >= count) return;
  uint16_t* own = pieces + index / cols * 3 * cols + index % cols;
  float rest = values[index];
  for (int piece = 2; piece >= 0; --piece) {
    own[piece * cols] = __float_as_uint(rest) >> 16;
    rest -= leading_bits(rest);
  }
}

}  // namespace

void split_floats(DeviceStream stream, Address values, int rows, int cols, Address pieces) {
  const DeviceGuard guard(stream.device);
  const int64_t count = int64_t{rows} * cols;
  launch(stream, split_kernel, ceil_div(count, kSplitThreads), kSplitThreads, 0, values.as<float>(),
         count, cols, pieces.as<uint16_t>());
}

void router_forward(DeviceStream stream, Matrix shape, Router router, Address logits, Address bias,
                    Address weights, Address chosen, Address chosen_copy) {
  const DeviceGuard guard(stream.device);
  const size_t shared_bytes = kWarps * (shape.cols + router.groups) * sizeof(float);
  dispatch_types(shape.dtype, router, [&](auto logit, auto weight) {
    using T = decltype(logit);
    using Result = decltype(weight);
    launch(stream, forward_kernel<T, Result>, ceil_div(shape.rows, kWarps), dim3(32, kWarps),
           shared_bytes, logits.as<T>(), shape.rows, shape.cols, router, bias.as<float>(),
           weights.as<Result>(), chosen.as<bool>(), chosen_copy.as<bool>());
  });
}

void router_backward(DeviceStream stream, Matrix shape, Router router, Address logits,
                     Address chosen, Address grad_weights, Address grad_logits) {
  const DeviceGuard guard(stream.device);
  dispatch_types(shape.dtype, router, [&](auto logit, auto weight) {
    using T = decltype(logit);
    using Result = decltype(weight);
    launch(stream, backward_kernel<T, Result>, ceil_div(shape.rows, kWarps), dim3(32, kWarps), 0,
           logits.as<T>(), shape.rows, shape.cols, router, chosen.as<bool>(),
           grad_weights.as<Result>(), grad_logits.as<T>());
  });
}

}  // namespace te_backend
