// The Python module.
#include "casters.h"
#include "kernels/api.h"
#include "kernels/gemm.h"

namespace py = pybind11;
using namespace te_backend;

void bind_userbuffers(py::module_ module);

namespace pybind11::detail {

FROM_INTEGER(DType);
FROM_INTEGER(Granularity);
FROM_INTEGER(Activation);
FROM_TUPLE(Queue, int, Address);
FROM_TUPLE(Matrix, DType, int64_t, int);
FROM_TUPLE(Groups, Address, int, int);
FROM_TUPLE(Stored, DType, int, int, Address, Address);
FROM_TUPLE(Sink, Address, Address, Address, Address, Address, Address, Address, Address, Address,
           Granularity, bool, bool, Groups);
FROM_TUPLE(Norm, Address, Address, Address, Address, bool);
FROM_TUPLE(Heads, Address, int64_t, int64_t, int64_t);
FROM_TUPLE(HeadLayout, unsigned, unsigned, unsigned, unsigned, bool);
FROM_TUPLE(Rotation, Address, int, bool, bool, float);
FROM_TUPLE(Compared, Address, Address, int, int, Granularity, bool, bool);
FROM_TUPLE(GemmOperand, DType, int64_t, int64_t, bool, Granularity);
FROM_TUPLE(GemmData, Address, Address, Address, Address, Address, Address);

}  // namespace pybind11::detail

PYBIND11_MODULE(_kernels, module) {
  module.doc() = "te-backend's CUDA kernels. Call them through te_backend.ops, which checks.";
  module.attr("architectures") = TE_BACKEND_ARCHITECTURES;
  module.def("cast", &te_backend::cast);
  module.def("cast_stack", &cast_stack);
  module.def("sum_rows", &sum_rows);
  module.def("sum_parts", &sum_parts);
  module.def("update_scales", &update_scales);
  module.def("tally", &tally);
  module.def("norm_forward", &norm_forward);
  module.def("norm_rebuild", &norm_rebuild);
  module.def("norm_backward", &norm_backward);
  module.def("activation_forward", &activation_forward);
  module.def("activation_backward", &activation_backward);
  module.def("plan_groups", &plan_groups);
  module.def("upload_addresses", &upload_addresses);
  module.def("route", &route);
  module.def("spread_over_choices", &spread_over_choices);
  module.def("permute", &permute);
  module.def("unpermute", &unpermute);
  module.def("grouped_gemm", &grouped_gemm);
  module.def("grouped_weight_grad", &grouped_weight_grad);
  module.def("gather_heads", &gather_heads);
  module.def("softmax_statistics", &softmax_statistics);
  module.def("cross_entropy_backward", &cross_entropy_backward);
  module.def("cublas_version", &cublas_version);
  py::class_<Gemm>(module, "Gemm")
      .def(py::init<int, GemmOperand, GemmOperand, int64_t, DType, bool, bool, GemmData, size_t>())
      .def_property_readonly("algorithms", &Gemm::algorithms)
      .def("splits_like_first", &Gemm::splits_like_first)
      .def("run", &Gemm::run);
  bind_userbuffers(module.def_submodule("userbuffers"));
}
