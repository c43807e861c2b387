// A warpgroup's two kinds of matrix product, and the registers that they read and write.
#pragma once

#include "../grouped_gemm_sm90/instructions.cuh"
#include "tiles.cuh"

namespace te_backend::attention {

using namespace sm90;

// Of a product of 64 x N, a thread holds N / 2 sums, in two rows that are 8 apart.
__device__ __forceinline__ constexpr int row_of(int sum) { return sum / 2 % 2; }
__device__ __forceinline__ constexpr int column_of(int sum) { return sum / 4 * 8 + sum % 2; }
// `column_of` counts from this one.
__device__ __forceinline__ int first_column() { return threadIdx.x % 4 * 2; }

template <int kLine>
__device__ __forceinline__ uint64_t descriptor(const uint8_t* tile, unsigned offset) {
  constexpr uint64_t kLayout = uint64_t{8 * kLine / 16} << 32 | uint64_t{128 / kLine} << 62;
  return kLayout | (shared_address(tile) % (1 << 18) / 16 + (offset / 16 + (1 << 16)));
}

#define TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define SUMS_64 "{" TEN() TEN(1) TEN(2) "%30,%31}"
#define SUMS_128 "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63}"
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define OUTPUTS_64 SIXTEEN(0), SIXTEEN(16)
#define OUTPUTS_128 OUTPUTS_64, SIXTEEN(32), SIXTEEN(48)
#define MULTIPLY(n, format, operands, flag, ...)                                          \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag                                 \
               ", 0;"                                                                     \
               "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32." format ".e4m3 " SUMS_##n \
               ", " operands ", add, 1, 1; }"                                             \
               : OUTPUTS_##n                                                              \
               : __VA_ARGS__)

// [64, width] @ [2 * N, width].T, both from rows in shared memory.
template <int kWidth, int N>
__device__ __forceinline__ void multiply_rows(float (&sums)[N], const uint8_t* own,
                                              const uint8_t* other) {
#pragma unroll
  for (int step = 0; step < kWidth / 32; ++step) {
    const uint64_t a = descriptor<kWidth>(own, step * 32), b = descriptor<kWidth>(other, step * 32);
    if constexpr (N == 64) {
      MULTIPLY(128, "e4m3", "%64, %65", "%66", "l"(a), "l"(b), "r"(step));
    } else {
      MULTIPLY(64, "e4m3", "%32, %33", "%34", "l"(a), "l"(b), "r"(step));
    }
  }
}

// A thread's FP8 share of [64, tokens].
template <int kTokens, bool kE5M2>
struct Rounded {
  unsigned words[kTokens / 8];

  __device__ void set(const float (&x)[kTokens / 2]) {
#pragma unroll
    for (int word = 0; word < kTokens / 8; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
#define ROUND(format)                                            \
  asm volatile("{ .reg .b16 low, high; cvt.rn.satfinite." format \
               "x2.f32 low, %2, %1; cvt.rn.satfinite." format    \
               "x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }" \
               : "=r"(words[word])                               \
               : "f"(x[i]), "f"(x[i + 1]), "f"(x[i + 4]), "f"(x[i + 5]))
      if constexpr (kE5M2) {
        ROUND("e5m2");
      } else {
        ROUND("e4m3");
      }
#undef ROUND
    }
  }
};

// [64, tokens] @ [tokens, 2 * N], from registers and from columns in shared memory.
template <int kTokens, bool kE5M2, int N>
__device__ __forceinline__ void multiply_columns(float (&sums)[N], const Rounded<kTokens, kE5M2>& x,
                                                 const uint8_t* columns, bool add) {
#pragma unroll
  for (int step = 0; step < kTokens / 32; ++step) {
    const unsigned* a = x.words + 4 * step;
    const uint64_t b = descriptor<kPanel>(columns, step / 2 * kPanel * 2 * N + step % 2 * 32);
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add || step > 0})
    if constexpr (N == 64 && kE5M2) {
      MULTIPLY(128, "e5m2", "{%64,%65,%66,%67}, %68", "%69", INPUTS);
    } else if constexpr (N == 64) {
      MULTIPLY(128, "e4m3", "{%64,%65,%66,%67}, %68", "%69", INPUTS);
    } else if constexpr (kE5M2) {
      MULTIPLY(64, "e5m2", "{%32,%33,%34,%35}, %36", "%37", INPUTS);
    } else {
      MULTIPLY(64, "e4m3", "{%32,%33,%34,%35}, %36", "%37", INPUTS);
    }
#undef INPUTS
  }
}

#undef TEN
#undef SUMS_64
#undef SUMS_128
#undef FOUR
#undef SIXTEEN
#undef OUTPUTS_64
#undef OUTPUTS_128
#undef MULTIPLY

// Writes one of the thread's two rows of a product with columns, from element `start` of `to`.
template <int N>
__device__ __forceinline__ void write_row(Address to, DType dtype, int64_t start, int width,
                                          const float (&sums)[N], int row, float factor) {
#pragma unroll
  for (int run = 0; run < N / 16; ++run) {
    const int feature = run * 32 + threadIdx.x % 4 * kLane;
    if (feature >= width) break;
    Floats<kLane> values;
#pragma unroll
    for (int i = 0; i < kLane; ++i) {
      values.at[i] = sums[run * 16 + i / 2 * 4 + row * 2 + i % 2] * factor;
    }
    if (dtype == DType::kBFloat16) {
      store(to.as<nv_bfloat16>() + start + feature, narrow<nv_bfloat16>(values));
    } else if (dtype == DType::kFloat16) {
      store(to.as<half>() + start + feature, narrow<half>(values));
    } else {
      store(to.as<float>() + start + feature, values);
    }
  }
}

}  // namespace te_backend::attention
