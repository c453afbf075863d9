#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace gpucomm::python {

namespace py = pybind11;

void bind_primitives(py::module_& module);
void bind_blueprint(py::module_& module);
void bind_copies(py::module_& module);
void bind_fingerprint(py::module_& module);
void bind_health(py::module_& module);
void bind_workers(py::module_& module);

}  // namespace gpucomm::python
