// The cast and the GEMM of csrc/kernels, behind XLA's foreign function interface.
// Nothing here validates: kernels.py makes every shape.
#include <array>
#include <map>
#include <mutex>

#include "kernels/api.h"
#include "kernels/gemm.h"
#include "xla/ffi/api/ffi.h"

namespace te_backend {
namespace {

namespace ffi = xla::ffi;
using Input = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;

Address address(const void* pointer) { return {reinterpret_cast<std::uintptr_t>(pointer)}; }
Address address(Input buffer) { return address(buffer.untyped_data()); }
Address address_if(bool wanted, Input buffer) { return wanted ? address(buffer) : Address{}; }

DType dtype_of(Input buffer) {
  switch (buffer.element_type()) {
    case ffi::DataType::F32:
      return DType::kFloat32;
    case ffi::DataType::F16:
      return DType::kFloat16;
    case ffi::DataType::BF16:
      return DType::kBFloat16;
    case ffi::DataType::F8E4M3FN:
      return DType::kE4M3;
    case ffi::DataType::F8E5M2:
      return DType::kE5M2;
    default:
      throw std::invalid_argument("the kernels do not take this dtype");
  }
}

ffi::Error run_cast(cudaStream_t stream, int32_t device, Input input, Input expected_amax,
                    Output rowwise, Output rowwise_scales, Output transposed,
                    Output transposed_scales, Output amax, int64_t granularity, bool by_row,
                    bool by_column) try {
  OutputPointers pointers{};
  pointers.granularity = static_cast<Granularity>(granularity);
  pointers.e5m2 = dtype_of(*rowwise) == DType::kE5M2;
  pointers.rowwise = address_if(by_row, *rowwise);
  pointers.rowwise_scales = address_if(by_row, *rowwise_scales);
  pointers.transposed = address_if(by_column, *transposed);
  pointers.transposed_scales = address_if(by_column, *transposed_scales);
  pointers.measure = pointers.granularity != Granularity::kRowBlock;
  pointers.measured_amax = address_if(pointers.measure, *amax);
  pointers.expected_amax = address_if(pointers.granularity == Granularity::kTensor, expected_amax);
  const Matrix shape{dtype_of(input), input.dimensions()[0],
                     static_cast<int>(input.dimensions()[1])};
  cast({device, address(stream)}, shape, address(input), pointers);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

ffi::Error run_gemm(cudaStream_t stream, int32_t device, Input a, Input a_scales, Input b,
                    Input b_scales, Output output, Output workspace, int64_t a_granularity,
                    int64_t b_granularity, bool fast) try {
  const int64_t m = a.dimensions()[0], n = b.dimensions()[0], k = a.dimensions()[1];
  const GemmOperand first{dtype_of(a), m, k, true, static_cast<Granularity>(a_granularity)};
  const GemmOperand second{dtype_of(b), n, k, true, static_cast<Granularity>(b_granularity)};
  const GemmData data{address(a),        address(a_scales), address(b),
                      address(b_scales), /*bias=*/{},       address(*output)};
  const auto code = [](Input buffer) { return static_cast<int64_t>(dtype_of(buffer)); };
  const std::array<int64_t, 10> problem{
      device, m, n, k, code(a), code(b), code(*output), a_granularity, b_granularity, fast};

  // Gemm is not safe across threads. Its plans are never freed, since cuBLASLt may unload first.
  static std::mutex mutex;
  static auto& plans = *new std::map<std::array<int64_t, 10>, Gemm>;
  const std::lock_guard lock(mutex);
  const auto plan = plans.try_emplace(problem, device, first, second, k, dtype_of(*output), fast,
                                      /*factors_on_device=*/false, data, workspace->size_bytes());
  alignas(16) static const float kOne = 1, kZero = 0;
  plan.first->second.run({device, address(stream)}, /*algorithm=*/0, data, address(&kOne),
                         address(&kZero), address(*workspace));
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

auto on_stream() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Ctx<ffi::DeviceOrdinal>();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(te_backend_cast, run_cast,
                              on_stream()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<int64_t>("granularity")
                                  .Attr<bool>("by_row")
                                  .Attr<bool>("by_column"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(te_backend_gemm, run_gemm,
                              on_stream()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<int64_t>("a_granularity")
                                  .Attr<int64_t>("b_granularity")
                                  .Attr<bool>("fast"));

#pragma GCC visibility pop

}  // namespace te_backend
