// The grouped GEMMs that end in a gated activation, or in its gradient.
#include "activation_epilogue.cuh"
#include "gradient_epilogue.cuh"
#include "kernel.cuh"

namespace te_backend::sm90 {
namespace {

template <Pass kPass, typename Epilogue>
void run_pass(DeviceStream stream, const Problem& problem, bool blockwise,
              const Epilogue& epilogue) {
  dispatch(blockwise, [&](auto by_block) {
    constexpr bool kBlockwise = decltype(by_block)::value;
    const DType dtype = problem.a_stored.dtype;
    if (dtype == DType::kBFloat16) {
      return run<Kind<DType::kBFloat16, kPass, false>>(stream, problem, epilogue);
    }
    if (dtype == DType::kE4M3) {
      return run<Kind<DType::kE4M3, kPass, kBlockwise>>(stream, problem, epilogue);
    }
    if constexpr (kPass == Pass::kActivationGrad) {
      if (dtype == DType::kE5M2) {
        return run<Kind<DType::kE5M2, kPass, kBlockwise>>(stream, problem, epilogue);
      }
    }
    throw std::invalid_argument("the grouped GEMM has no activation for this dtype");
  });
}

GemmMatrix input_of(Matrix shape, const ActivationCall& call) {
  return {shape.dtype, static_cast<int>(shape.rows), 2 * shape.cols, call.input, {}};
}

}  // namespace
}  // namespace te_backend::sm90

namespace te_backend {

void grouped_gemm_activation(DeviceStream stream, const GroupedProduct& product, Matrix shape,
                             ActivationCall call, OutputPointers output) {
  using namespace sm90;
  const DeviceGuard guard(stream.device);
  const Output out(output, shape.rows, shape.cols);
  if (out.measure) clear_measured_amax(stream, out);
  const ActivationEpilogue epilogue{{shape, call}, out.measure ? out.measuring() : out};
  const Problem problem = problem_of(stream, product, input_of(shape, call));
  run_pass<Pass::kActivation>(stream, problem, product.blockwise, epilogue);
}

void grouped_gemm_activation_backward(DeviceStream stream, const GroupedProduct& product,
                                      Matrix shape, ActivationCall call, Address weight_sums,
                                      OutputPointers grad_input, OutputPointers output) {
  using namespace sm90;
  const DeviceGuard guard(stream.device);
  const GradientEpilogue epilogue{{shape, call, {}, weight_sums},
                                  GradientEpilogue::Producer::outputs(shape, grad_input, output)};
  Problem problem = problem_of(stream, product, input_of(shape, call));
  problem.output = describe_tiles(problem.output_stored);
  problem.output_stored.cols = shape.cols;
  run_pass<Pass::kActivationGrad>(stream, problem, product.blockwise, epilogue);
}

}  // namespace te_backend
