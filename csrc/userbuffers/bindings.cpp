// The Python side of the userbuffers. te_backend/parallel/tensor/userbuffers.py is its one caller.
#include <pybind11/functional.h>

#include "../casters.h"
#include "group.h"

namespace py = pybind11;
using namespace te_backend::userbuffers;

namespace pybind11::detail {

FROM_INTEGER(Phase);
FROM_TUPLE(Runs, size_t, size_t, size_t, size_t);

}  // namespace pybind11::detail

namespace {

void raise_on_ctrl_c() {
  const py::gil_scoped_acquire python;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

Group* join(int rank, std::vector<int> ranks, py::function all_gather, py::function barrier,
            int device, double timeout_seconds) {
  const auto gather_bytes = [all_gather](const std::string& value) {
    return all_gather(py::bytes(value)).cast<std::vector<std::string>>();
  };
  return new Group({rank, std::move(ranks), gather_bytes, [barrier] { barrier(); }}, device,
                   Seconds(timeout_seconds), raise_on_ctrl_c);
}

}  // namespace

void bind_userbuffers(py::module_ module) {
  py::register_exception<Unavailable>(module, "Unavailable", PyExc_RuntimeError);
  py::register_exception<PeerError>(module, "PeerError", PyExc_RuntimeError);
  module.def("new_stream", &new_stream);
  py::class_<Buffer>(module, "Buffer")
      .def_property_readonly("bytes", &Buffer::bytes)
      .def_property_readonly(
          "address", [](Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.own()); })
      .def("release", &Buffer::release);
  // Never deleted: only all ranks together may free what they have mapped of each other.
  py::class_<Group, std::unique_ptr<Group, py::nodelete>>(module, "Group")
      .def(py::init(&join))
      .def("add_buffer", &Group::add_buffer, py::return_value_policy::reference)
      .def("put", &Group::put)
      .def("spread", &Group::spread)
      .def_property_readonly("words", &Group::words)
      .def("signal", &Group::signal)
      .def("wait", &Group::wait, py::call_guard<py::gil_scoped_release>());
}
