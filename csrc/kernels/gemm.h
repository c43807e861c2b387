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

// Which release to open, of 12 and 13. A process may hold both. It counts until the first use.
void choose_cublas(int major);
// As 10000 * major + 100 * minor + patch.
size_t cublas_version();

class Gemm {
 public:
  // `fast` means fast accumulation for FP8 operands, and TF32 for FP32 ones.
  Gemm(int device, GemmOperand a, GemmOperand b, int64_t k, DType output, bool fast,
       bool factors_on_device, GemmData example, size_t workspace_bytes);

  // Algorithm 0 is cuBLASLt's first choice among those that count every term.
  size_t algorithms() const { return algorithms_.size(); }
  // Whether it cuts the sum where algorithm 0 does.
  bool splits_like_first(size_t algorithm) const;
  // Keeps only the first algorithm of `other`, which differs from this in its rows alone.
  void follow(const Gemm& other) { algorithms_ = {other.algorithms_[0]}; }
  // output = alpha * product + beta * output, where both factors are FP32.
  void run(DeviceStream stream, size_t algorithm, GemmData data, Address alpha, Address beta,
           Address workspace);

 private:
  using Algorithms = std::vector<cublasLtMatmulAlgo_t>;

  template <typename Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value);
  void bind(const GemmData& data);
  Algorithms suggestions(int device, cublasLtReductionScheme_t reduction) const;
  Algorithms with_fewer_splits(int device, const Algorithms& faulty, int64_t k) const;

  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> a_, b_, output_;
  Algorithms algorithms_;
  size_t workspace_bytes_;
};

}  // namespace te_backend
