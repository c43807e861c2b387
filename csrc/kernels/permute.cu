// Copies tokens to the rows of their experts, and sums those rows back into tokens.
#include "tiles.cuh"

namespace te_backend {
namespace {

template <typename T>
struct Gathered : NumberedColumns {
  using Element = T;
  static constexpr int kOutputs = 1, kRowsInFlight = 16 / sizeof(T), kResidentBlocks = 4;
  using RepeatsRows = std::true_type;
  template <int N>
  struct Inputs {
    Vector<T, N> values;
    float weight;
  };

  const T* tokens;
  const int* token_of_row;
  const float* weights;
  int cols;

  template <int N>
  __device__ Inputs<N> fetch(unsigned col, unsigned row) const {
    return {load<N>(element(tokens, token_of_row[row], cols, col)), weights ? weights[row] : 1};
  }
  template <int N>
  __device__ void compute(unsigned, const Inputs<N>& in, Vector<T, N> (&results)[1]) const {
    if (!weights) return copy(results, &in.values);
    results[0] = narrow<T>(times(widen(in.values), in.weight));
  }
};

constexpr int kMostThreads = 256;

// One block a token. Its rows are summed in FP32, in the order of the experts. Each is rounded
// after its bias and after its weight, as it would be if kernels of their own applied those.
// So is the sum, before and after each addend.
template <typename T, bool kBiased>
__global__ void __launch_bounds__(kMostThreads)
    unpermute_kernel(const T* rows, int row_count, int cols, const int* row_of_choice, int experts,
                     const float* weights, RowBiases biases, const T* first_addend,
                     const T* second_addend, T* tokens, bool whole) {
  wait_for_earlier_kernels();
  __shared__ int chosen[kMostGroups], chosen_groups[kBiased ? kMostGroups : 1], chosen_count;
  if (threadIdx.x < 32) {
    int found = 0;
    for (int first = 0; first < experts; first += 32) {
      const int expert = first + threadIdx.x;
      const int row = expert < experts ? *element(row_of_choice, blockIdx.x, experts, expert) : -1;
      const bool taken = 0 <= row && row < row_count;
      const unsigned takers = __ballot_sync(kWholeWarp, taken);
      if (taken) {
        const int place = found + __popc(takers & ((1u << threadIdx.x) - 1));
        chosen[place] = row;
        if constexpr (kBiased) chosen_groups[place] = group_of_row(biases.groups, row);
      }
      found += __popc(takers);
    }
    if (threadIdx.x == 0) chosen_count = found;
  }
  __syncthreads();

  for (int col = threadIdx.x * kLane; col < cols; col += blockDim.x * kLane) {
    const auto load_addend = [&](const T* addend) {
      return load_up_to(element(addend, blockIdx.x, cols, col), cols - col, whole);
    };
    // They are loaded first, so that their latency hides behind that of the rows.
    Vector<T, kLane> first{}, second{};
    if (first_addend) first = load_addend(first_addend);
    if (second_addend) second = load_addend(second_addend);
    Floats<kLane> sum{};
#pragma unroll 4
    for (int i = 0; i < chosen_count; ++i) {
      auto row = load_up_to(element(rows, chosen[i], cols, col), cols - col, whole);
      if constexpr (kBiased) {
        const T* bias = element(biases.values.as<T>(), max(chosen_groups[i], 0), cols, col);
        row = add_scaled(row, load_up_to(bias, cols - col, whole),
                         biases.weights.as<float>()[chosen[i]]);
        if (chosen_groups[i] == kSpare) clear(row);
      }
      auto values = widen(row);
      if (weights) values = widen(narrow<T>(times(values, weights[chosen[i]])));
#pragma unroll
      for (int j = 0; j < kLane; ++j) sum.at[j] += values.at[j];
    }
    auto total = narrow<T>(sum);
    if (first_addend) total = add(total, first);
    if (second_addend) total = add(total, second);
    store_up_to(element(tokens, blockIdx.x, cols, col), total, cols - col, whole);
  }
}

}  // namespace

void permute(DeviceStream stream, Matrix shape, Address tokens, Address token_of_row,
             Address weights, OutputPointers pointers) {
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Gathered<T> producer{
        {}, tokens.as<T>(), token_of_row.as<int>(), weights.as<float>(), shape.cols};
    produce(stream, shape, producer, {Output(pointers, shape.rows, shape.cols)}, aligned(tokens));
  });
}

void unpermute(DeviceStream stream, Matrix shape, Address rows, Address row_of_choice, int experts,
               Address weights, RowBiases biases, Address first_addend, Address second_addend,
               int token_count, Address tokens) {
  const DeviceGuard guard(stream.device);
  // A token with one row gives a thread a single load, too little beside looking that row up.
  const int cols_each = experts == 1 ? 4 * kLane : kLane;
  const int threads = std::min<int>(kMostThreads, round_up(ceil_div(shape.cols, cols_each), 32));
  const bool whole =
      shape.cols % kLane == 0 && aligned(rows, tokens, biases.values, first_addend, second_addend);
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = biases.values ? unpermute_kernel<T, true> : unpermute_kernel<T, false>;
    launch(stream, kernel, token_count, threads, 0, rows.as<T>(), shape.rows, shape.cols,
           row_of_choice.as<int>(), experts, weights.as<float>(), biases, first_addend.as<T>(),
           second_addend.as<T>(), tokens.as<T>(), whole);
  });
}

}  // namespace te_backend
