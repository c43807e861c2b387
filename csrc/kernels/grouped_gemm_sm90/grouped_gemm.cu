// The grouped GEMMs that store their products.
#include "kernel.cuh"

namespace te_backend::sm90 {
namespace {

template <Pass kPass>
void run_pass(DeviceStream stream, const Problem& problem, bool blockwise) {
  constexpr Pass kFp8Pass = kPass == Pass::kInputGrad ? Pass::kForward : kPass;
  dispatch(blockwise, [&](auto by_block) {
    constexpr bool kBlockwise = decltype(by_block)::value;
    switch (problem.a_stored.dtype) {
      case DType::kE4M3:
        return run<Kind<DType::kE4M3, kFp8Pass, kBlockwise>>(stream, problem);
      case DType::kE5M2:
        return run<Kind<DType::kE5M2, kFp8Pass, kBlockwise>>(stream, problem);
      case DType::kBFloat16:
        return run<Kind<DType::kBFloat16, kPass, false>>(stream, problem);
      case DType::kFloat16:
        return run<Kind<DType::kFloat16, kPass, false>>(stream, problem);
      default:
        throw std::invalid_argument("the grouped GEMM reads FP8, BF16 or FP16");
    }
  });
}

// Whether no two of these FP32 matrices overlap, as those of tied weights do.
bool are_apart(std::vector<Address> starts, const GemmMatrix& shape) {
  const size_t bytes = sizeof(float) * shape.rows * shape.cols;
  std::sort(starts.begin(), starts.end(), [](Address a, Address b) { return a.value < b.value; });
  const auto overlap = [&](Address a, Address b) { return b.value - a.value < bytes; };
  return std::adjacent_find(starts.begin(), starts.end(), overlap) == starts.end();
}

}  // namespace
}  // namespace te_backend::sm90

namespace te_backend {

void grouped_gemm(DeviceStream stream, const GroupedProduct& product, GemmMatrix output) {
  using namespace sm90;
  const DeviceGuard guard(stream.device);
  const Problem problem = problem_of(stream, product, output);
  (product.input_grad ? run_pass<Pass::kInputGrad> : run_pass<Pass::kForward>)(stream, problem,
                                                                               product.blockwise);
}

void grouped_weight_grad(DeviceStream stream, Groups groups, GemmMatrix grad, GemmMatrix input,
                         bool blockwise, GemmMatrix output, const std::vector<Address>& outputs,
                         bool accumulate, Address workspace) {
  using namespace sm90;
  const DeviceGuard guard(stream.device);
  Problem problem = problem_of(groups, grad, input, output, workspace);
  problem.a = grad.scales ? describe(grad, kBlock) : describe_ragged(grad, kTransposedBoxRows);
  problem.b = grad.scales ? describe(input, kBlock) : describe_ragged(input, kTransposedBoxRows);
  problem.accumulate = accumulate;
  problem.may_fetch_old =
      accumulate && output.dtype == DType::kFloat32 && are_apart(outputs, output);
  describe_each(stream, describe(output, kWarpRows), outputs, workspace);
  const bool adds_to_16_bits = accumulate && output.dtype != DType::kFloat32;
  (adds_to_16_bits ? run_pass<Pass::kAddTo16Bits> : run_pass<Pass::kWeightGrad>)(stream, problem,
                                                                                 blockwise);
}

}  // namespace te_backend
