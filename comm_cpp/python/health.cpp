#include "bindings.h"

namespace gpucomm::python {

void bind_health(py::module_& module) { module.def_submodule("health"); }

}  // namespace gpucomm::python
