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

// Specialized by FROM_NAMED_TUPLE: a name and a member pointer for each item of the tuple.
template <typename Struct>
struct named_fields;

// Reads a NamedTuple by position, which is fast. `names` lets a test hold Python to that order.
template <typename Struct>
struct named_tuple_caster {
  PYBIND11_TYPE_CASTER(Struct, const_name("tuple"));

  bool load(handle source, bool convert) {
    const auto load_all = [&](auto... fields) {
      PyObject* items = source.ptr();
      if (!PyTuple_Check(items) || PyTuple_GET_SIZE(items) != sizeof...(fields)) return false;
      Py_ssize_t index = 0;
      return (load_field(value.*fields.second, PyTuple_GET_ITEM(items, index++), convert) && ...);
    };
    value = Struct{};
    return std::apply(load_all, named_fields<Struct>::all);
  }

  static tuple names() {
    return std::apply([](auto... fields) { return pybind11::make_tuple(fields.first...); },
                      named_fields<Struct>::all);
  }

 private:
  template <typename Field>
  static bool load_field(Field& field, handle item, bool convert) {
    make_caster<Field> inner;
    if (!inner.load(item, convert)) return false;
    field = cast_op<Field>(inner);
    return true;
  }
};

#define FIELD(name) std::make_pair(#name, &Self::name)
#define FROM_NAMED_TUPLE(Struct, ...)                         \
  template <>                                                 \
  struct named_fields<Struct> {                               \
    using Self = Struct;                                      \
    static constexpr auto all = std::make_tuple(__VA_ARGS__); \
  };                                                          \
  template <>                                                 \
  struct type_caster<Struct> : named_tuple_caster<Struct> {}
#define FROM_INTEGER(Enum) \
  template <>              \
  struct type_caster<Enum> : converting_caster<Enum, int> {}
#define FROM_TUPLE(Struct, ...) \
  template <>                   \
  struct type_caster<Struct> : converting_caster<Struct, std::tuple<__VA_ARGS__>> {}

}  // namespace pybind11::detail
