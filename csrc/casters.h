// Addresses and enums arrive from Python as integers, and structs as tuples of their fields.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels/launch.h"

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
struct type_caster<te_backend::Address> {
  PYBIND11_TYPE_CASTER(te_backend::Address, const_name("int"));

  bool load(handle source, bool) {
    if (!PyLong_Check(source.ptr())) return false;
    value.value = source.cast<std::uintptr_t>();
    return true;
  }
  static handle cast(te_backend::Address address, return_value_policy, handle) {
    return int_(address.value).release();
  }
};

#define FROM_INTEGER(Enum) \
  template <>              \
  struct type_caster<Enum> : converting_caster<Enum, int> {}
#define FROM_TUPLE(Struct, ...) \
  template <>                   \
  struct type_caster<Struct> : converting_caster<Struct, std::tuple<__VA_ARGS__>> {}

}  // namespace pybind11::detail
