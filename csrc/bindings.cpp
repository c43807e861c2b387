// The Python module. Addresses and enums arrive as integers, and structs as tuples of their fields.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels/api.h"
#include "kernels/gemm.h"

namespace py = pybind11;
using namespace te_backend;

namespace pybind11::detail {

template <typename Target, typename Source>
struct converting_caster {
  PYBIND11_TYPE_CASTER(Target, make_caster<Source>::name);

  bool load(handle source, bool convert) {
    make_caster<Source> inner;
    if (!inner.load(source, convert)) return false;
    if constexpr (std::is_enum_v<Target>) {
      value = static_cast<Target>(cast_op<Source>(inner));
    } else {
      value = std::apply([](auto... fields) { return Target{fields...}; },
                         cast_op<Source>(std::move(inner)));
    }
    return true;
  }
};

template <>
struct type_caster<Address> {
  PYBIND11_TYPE_CASTER(Address, const_name("int"));

  bool load(handle source, bool) {
    if (!PyLong_Check(source.ptr())) return false;
    value.value = source.cast<std::uintptr_t>();
    return true;
  }
};

#define FROM_INTEGER(Enum) \
  template <>              \
  struct type_caster<Enum> : converting_caster<Enum, int> {}
#define FROM_TUPLE(Struct, ...) \
  template <>                   \
  struct type_caster<Struct> : converting_caster<Struct, std::tuple<__VA_ARGS__>> {}

FROM_INTEGER(DType);
FROM_INTEGER(Granularity);
FROM_INTEGER(Activation);
FROM_TUPLE(Queue, int, Address);
FROM_TUPLE(Matrix, DType, int64_t, int);
FROM_TUPLE(Sink, Address, Address, Address, Address, Address, Address, Address, Address, Address,
           Granularity, bool, bool);
FROM_TUPLE(Norm, Address, Address, Address, Address, bool);
FROM_TUPLE(Heads, Address, int64_t, int64_t, int64_t);
FROM_TUPLE(HeadLayout, unsigned, unsigned, unsigned, unsigned, bool);
FROM_TUPLE(Rotation, Address, int, bool, bool);
FROM_TUPLE(GemmOperand, DType, int64_t, int64_t, bool, Granularity);
FROM_TUPLE(GemmData, Address, Address, Address, Address, Address, Address);

}  // namespace pybind11::detail

PYBIND11_MODULE(_kernels, module) {
  module.doc() = "te-backend's CUDA kernels. Call them through te_backend.ops, which checks.";
  module.attr("architectures") = TE_BACKEND_ARCHITECTURES;
  module.def("cast", &te_backend::cast);
  module.def("sum_rows", &sum_rows);
  module.def("update_scales", &update_scales);
  module.def("norm_forward", &norm_forward);
  module.def("norm_rebuild", &norm_rebuild);
  module.def("norm_backward", &norm_backward);
  module.def("activation_forward", &activation_forward);
  module.def("activation_backward", &activation_backward);
  module.def("gather_heads", &gather_heads);
  module.def("softmax_statistics", &softmax_statistics);
  module.def("cross_entropy_backward", &cross_entropy_backward);
  py::class_<Gemm>(module, "Gemm")
      .def(py::init<int, GemmOperand, GemmOperand, int64_t, DType, bool, GemmData, size_t>())
      .def_property_readonly("algorithms", &Gemm::algorithms)
      .def("run", &Gemm::run);
}
