// The real handlers over a cast and a Gemm on the host, which follow csrc/kernels/api.h and gemm.h.
// With them, all but the CUDA code runs without a GPU.
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime_api.h>

#include <cmath>

#include "xla/ffi/api/ffi.h"

template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;
  template <typename... Unused>
  static std::optional<Type> Decode(Unused&&...) {
    return Type{};
  }
};

#include "../handlers.cpp"

namespace te_backend {
namespace {

template <typename Function>
void with_type(DType dtype, Function function) {
  if (dtype == DType::kFloat32) function(float{});
  if (dtype == DType::kFloat16) function(__half{});
  if (dtype == DType::kBFloat16) function(__nv_bfloat16{});
  if (dtype == DType::kE4M3) function(__nv_fp8_e4m3{});
  if (dtype == DType::kE5M2) function(__nv_fp8_e5m2{});
}

float load(DType dtype, Address data, int64_t index) {
  float value = 0;
  with_type(dtype, [&](auto zero) { value = float(data.as<decltype(zero)>()[index]); });
  return value;
}

void store(DType dtype, Address data, int64_t index, float value) {
  with_type(dtype, [&](auto zero) { data.as<decltype(zero)>()[index] = decltype(zero)(value); });
}

// Where the scale of an element of a padded [rows, cols] matrix lies.
int64_t slot(Granularity granularity, int64_t rows, int64_t cols, int64_t row, int64_t col) {
  if (granularity == Granularity::kTensor) return 0;
  if (granularity == Granularity::kRowBlock) return col / 128 * rows + row;
  return row / 128 * round_up(ceil_div(cols, 128), 4) + col / 128;
}

struct Problem {
  GemmOperand a, b;
  int64_t k;
  DType output;
};
std::map<const Gemm*, Problem> problems;

}  // namespace

void cast(DeviceStream, Matrix shape, Address input, OutputPointers out) {
  const bool one_scale = out.granularity == Granularity::kTensor;
  for (const bool flip : {false, true}) {
    const Address data = flip ? out.transposed : out.rowwise;
    const Address scales = flip ? out.transposed_scales : out.rowwise_scales;
    if (!data) continue;
    const int64_t rows = round_up(flip ? shape.cols : shape.rows, 16);
    const int64_t cols = round_up(flip ? shape.rows : shape.cols, 16);
    const auto at = [&](int64_t i) {
      const int64_t row = flip ? i % cols : i / cols, col = flip ? i / cols : i % cols;
      const bool inside = row < shape.rows && col < shape.cols;
      return inside ? load(shape.dtype, input, row * shape.cols + col) : 0;
    };
    const auto slot_of = [&](int64_t i) {
      return slot(out.granularity, rows, cols, i / cols, i % cols);
    };
    std::map<int64_t, float> amax;
    for (int64_t i = 0; i < rows * cols; ++i) {
      amax[slot_of(i)] = std::max(amax[slot_of(i)], std::fabs(at(i)));
    }
    if (one_scale) *out.measured_amax.as<float>() = amax[0];
    if (one_scale && *out.expected_amax.as<float>() > 0) amax[0] = *out.expected_amax.as<float>();
    for (int64_t i = 0; i < rows * cols; ++i) {
      float scale = amax[slot_of(i)] ? (out.e5m2 ? 57344 : 448) / amax[slot_of(i)] : 1;
      if (!one_scale) scale = std::ldexp(1.f, std::ilogb(scale));
      scales.as<float>()[slot_of(i)] = 1 / scale;
      store(out.e5m2 ? DType::kE5M2 : DType::kE4M3, data, i, at(i) * scale);
    }
  }
}

Gemm::Gemm(int, GemmOperand a, GemmOperand b, int64_t k, DType output, bool, bool, GemmData,
           size_t) {
  if (a.rows % 16 || b.rows % 16 || k % 16) throw std::invalid_argument("an unpadded operand");
  problems[this] = {a, b, k, output};
}

void Gemm::run(DeviceStream, size_t, GemmData data, Address alpha, Address beta, Address) {
  if (*alpha.as<float>() != 1 || *beta.as<float>() != 0) throw std::invalid_argument("bad factors");
  const Problem& problem = problems[this];
  const int64_t k = problem.k, n = problem.b.rows;
  const auto dequantize = [k](GemmOperand operand, Address bytes, Address scales) {
    std::vector<double> values(operand.rows * k);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = load(operand.dtype, bytes, i / k * operand.stride + i % k);
      values[i] *= scales.as<float>()[slot(operand.granularity, operand.rows, k, i / k, i % k)];
    }
    return values;
  };
  const auto a = dequantize(problem.a, data.a, data.a_scales);
  const auto b = dequantize(problem.b, data.b, data.b_scales);
  for (int64_t i = 0; i < problem.a.rows * n; ++i) {
    const double* row = &a[i / n * k];
    store(problem.output, data.output, i, std::inner_product(row, row + k, &b[i % n * k], 0.0));
  }
}

}  // namespace te_backend
