// Measures attention's inputs and casts them. A block takes one panel of one head.
#include "tiles.cuh"

namespace te_backend::attention {
namespace {

constexpr int kMostInputs = 4, kTokensEach = 4, kQuads = kPanel / kTokensEach;

template <int kWidth>
constexpr int kCastThreads = kQuads * kWidth / kLane;

struct Inputs {
  AttentionInput at[kMostInputs];
  unsigned ends[kMostInputs];  // of each input's blocks
};

// A thread's share of a panel: 8 features of the tokens in 4 consecutive places.
template <typename T, int kWidth>
struct Share {
  static constexpr int kLanes = kWidth / kLane;

  const int lane = threadIdx.x % kLanes, quad = threadIdx.x / kLanes;
  int index = 0, head, batch, panel, group;
  bool is_real[kTokensEach];
  Vector<T, kLane> values[kTokensEach];

  __device__ Share(const Fp8Attention& problem, const Inputs& inputs, unsigned block) {
    while (block >= inputs.ends[index]) ++index;
    if (index) block -= inputs.ends[index - 1];
    const AttentionInput& input = inputs.at[index];
    head = block % input.heads, block /= input.heads;
    batch = block % problem.batch, panel = block / problem.batch;
    group = batch * problem.groups + head / (input.heads / problem.groups);
#pragma unroll
    for (int i = 0; i < kTokensEach; ++i) {
      is_real[i] = token(i) < input.tokens;
      if (is_real[i] && input.ranges) {
        const int2 range = input.ranges.as<int2>()[token(i)];
        is_real[i] = range.x < range.y;
      }
    }
    read(input.values.as<T>() + batch * input.batch_stride + head * input.head_stride,
         input.token_stride, input.width, values);
  }

  __device__ int token(int i) const { return panel * kPanel + token_at(quad * kTokensEach + i); }

  __device__ void read(const T* first, int64_t stride, int width,
                       Vector<T, kLane> (&to)[kTokensEach]) const {
#pragma unroll
    for (int i = 0; i < kTokensEach; ++i) {
      clear(to[i]);
      if (is_real[i] && lane * kLane < width) {
        to[i] = load<kLane>(first + token(i) * stride + lane * kLane);
      }
    }
  }
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kCastThreads<kWidth>)
    measure_kernel(const __grid_constant__ Fp8Attention problem,
                   const __grid_constant__ Inputs inputs) {
  wait_for_earlier_kernels();
  // The cast goes the other way, and so begins with what is still in L2.
  const Share<T, kWidth> share(problem, inputs, gridDim.x - 1 - blockIdx.x);
  float amax = 0, most = 0;
  for (const auto& values : share.values) {
    if constexpr (sizeof(T) == 2) {
      amax = larger(amax, amax_of(values));
    } else {
      amax = larger(amax, amax_of<kLane>(values));
    }
  }
  // The bit patterns of magnitudes are ordered as they are, with NaN last.
  amax = __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(amax)));
  const float scale = power_of_two_scale(amax, false);  // keeps the squares within FP32
  for (const auto& values : share.values) {
    float squares = 0;
    for (float x : times(widen(values), scale).at) squares = fmaf(x, x, squares);
    most = larger(most, sum_across<kWidth / kLane>(squares));
  }
  const float norm = sqrtf(most) * invert_power_of_two(scale);

  constexpr int kWarps = kCastThreads<kWidth> / 32;
  __shared__ unsigned norms[kWarps];
  const unsigned of_warp = __reduce_max_sync(kWholeWarp, __float_as_uint(norm));
  if (threadIdx.x % 32 == 0) norms[threadIdx.x / 32] = of_warp;
  __syncthreads();
  if (threadIdx.x == 0) {
    unsigned largest = 0;
    for (unsigned bits : norms) largest = max(largest, bits);
    atomicMax(inputs.at[share.index].norms.template as<unsigned>() + share.group, largest);
  }
}

// The mean takes the rounded gradient, as the weights' gradients do, so that their errors cancel.
template <typename T, int kWidth>
__device__ void write_statistics(const Fp8Attention& problem, const Share<T, kWidth>& share,
                                 const Fp8Words<kLane> (&grads)[kTokensEach]) {
  const int head = share.batch * problem.heads + share.head;
  Vector<T, kLane> outputs[kTokensEach];
  share.read(problem.output.as<T>() + int64_t{head} * problem.v_width,
             int64_t{problem.batch} * problem.heads * problem.v_width, problem.v_width, outputs);
  const float value_scale = scale_of(problem, kValue, share.group);
  Floats<kTokensEach> exponents, offsets;
#pragma unroll
  for (int i = 0; i < kTokensEach; ++i) {
    const auto grad = dequantize_e4m3(reinterpret_cast<const Vector<uint8_t, kLane>&>(grads[i]), 1);
    float mean = 0;
    for (float term : times(times(widen(outputs[i]), value_scale), grad).at) mean += term;
    offsets.at[i] = -sum_across<kWidth / kLane>(mean) * score_grad_factor(problem.e5m2_weights);
    const float lse = share.is_real[i]
                          ? *element(problem.lse.as<float>(), head, problem.queries, share.token(i))
                          : INFINITY;
    exponents.at[i] =
        lse == -INFINITY ? lse : fmaf(lse, -kLog2E, weight_exponent(problem.e5m2_weights));
  }
  if (share.lane > 0) return;
  Statistics* statistics = element(problem.statistics.as<Statistics>(), head,
                                   padded(problem.queries) / kPanel, share.panel);
  store(statistics->exponents + share.quad * kTokensEach, exponents);
  store(statistics->offsets + share.quad * kTokensEach, offsets);
}

template <typename T, int kWidth>
__device__ void write_columns(uint8_t* panel, const Share<T, kWidth>& share,
                              const Fp8Words<kLane> (&bytes)[kTokensEach]) {
  __shared__ unsigned words[kWidth][kQuads];  // the XOR below spreads them over the banks
#pragma unroll
  for (int i = 0; i < kLane; ++i) {
    const unsigned pick = 0x40 + 0x11 * (i % 4);
    words[share.lane * kLane + i][share.quad ^ share.lane] =
        __byte_perm(__byte_perm(bytes[0].at[i / 4], bytes[1].at[i / 4], pick),
                    __byte_perm(bytes[2].at[i / 4], bytes[3].at[i / 4], pick), 0x5410);
  }
  __syncthreads();
#pragma unroll
  for (int round = 0; round < 2; ++round) {
    const int chunk = round * kCastThreads<kWidth> + threadIdx.x, feature = feature_in(chunk / 4);
    Vector<unsigned, 4> line;
#pragma unroll
    for (int i = 0; i < 4; ++i) line.at[i] = words[feature][(chunk % 4 * 4 + i) ^ feature / kLane];
    store(reinterpret_cast<unsigned*>(panel + swizzled<kPanel>(chunk * 16)), line);
  }
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kCastThreads<kWidth>)
    cast_kernel(const __grid_constant__ Fp8Attention problem,
                const __grid_constant__ Inputs inputs) {
  wait_for_earlier_kernels();
  const Share<T, kWidth> share(problem, inputs, blockIdx.x);
  const AttentionInput& input = inputs.at[share.index];
  const float scale = scale_for(input.norms.as<float>()[share.group]);
  Fp8Words<kLane> bytes[kTokensEach];
#pragma unroll
  for (int i = 0; i < kTokensEach; ++i) bytes[i] = quantize(widen(share.values[i]), scale, false);
  const int64_t head = share.batch * input.heads + share.head;
  const int64_t start = (head * padded(input.tokens) + share.panel * kPanel) * kWidth;
  if (input.rows) {
#pragma unroll
    for (int i = 0; i < kTokensEach; ++i) {
      const unsigned offset = share.token(i) % kPanel * kWidth + share.lane * kLane;
      uint8_t* to = input.rows.as<uint8_t>() + start + swizzled<kWidth>(offset);
      *reinterpret_cast<uint2*>(to) = {bytes[i].at[0], bytes[i].at[1]};
    }
  }
  if (problem.statistics && share.index == 0) write_statistics(problem, share, bytes);
  if (input.columns) write_columns(input.columns.as<uint8_t>() + start, share, bytes);
}

void run(DeviceStream stream, const Fp8Attention& problem, const std::vector<AttentionInput>& given,
         bool measures) {
  if (given.size() > kMostInputs) throw std::invalid_argument("attention has at most four inputs");
  const DeviceGuard guard(stream.device);
  Inputs inputs{};
  unsigned blocks = 0;
  for (size_t i = 0; i < given.size(); ++i) {
    inputs.at[i] = given[i];
    inputs.ends[i] = blocks += padded(given[i].tokens) / kPanel * problem.batch * given[i].heads;
  }
  dispatch(problem.dtype, [&](auto zero) {
    dispatch(problem.tile_width == 128, [&](auto is_wide) {
      using T = decltype(zero);
      constexpr int kWidth = decltype(is_wide)::value ? 128 : 64;
      launch(stream, measures ? measure_kernel<T, kWidth> : cast_kernel<T, kWidth>, blocks,
             kCastThreads<kWidth>, 0, problem, inputs);
    });
  });
}

}  // namespace
}  // namespace te_backend::attention

namespace te_backend {

void measure_heads(DeviceStream stream, Fp8Attention problem, std::vector<AttentionInput> inputs) {
  attention::run(stream, problem, inputs, true);
}

void cast_heads(DeviceStream stream, Fp8Attention problem, std::vector<AttentionInput> inputs) {
  attention::run(stream, problem, inputs, false);
}

}  // namespace te_backend
