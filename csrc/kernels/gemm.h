// One cuBLASLt problem, output[m, n] = a[m, k] @ b[n, k].T, with its candidate algorithms.
#pragma once

#include <cublasLt.h>

#include <memory>
#include <vector>

#include "api.h"

namespace te_backend {

struct GemmOperand {
  DType dtype;
  int64_t rows;
  int64_t stride;  // between rows if k_contiguous, else between columns
  bool k_contiguous;
  Granularity granularity;
};

// The addresses of one call. Scales are null unless the operands are FP8.
struct GemmData {
  Address a, a_scales, b, b_scales, bias, output;
};

class Gemm {
 public:
  Gemm(int device, GemmOperand a, GemmOperand b, int64_t k, DType output, bool fast_accumulation,
       GemmData example, size_t workspace_bytes);

  // Algorithm 0 is cuBLASLt's own first choice.
  size_t algorithms() const { return algorithms_.size(); }
  void run(Queue queue, size_t algorithm, GemmData data, bool accumulate, Address workspace);

 private:
  template <typename Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value);
  void bind(const GemmData& data);

  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> a_, b_, output_;
  std::vector<cublasLtMatmulHeuristicResult_t> algorithms_;
  size_t workspace_bytes_;
};

}  // namespace te_backend
