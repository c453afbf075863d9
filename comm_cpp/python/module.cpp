#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  // Gives PyTorch's C++ errors their Python types, and their messages without a C++ stack trace.
  pybind11::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    }
  });
  gpucomm::python::bind_primitives(module);
  gpucomm::python::bind_blueprint(module);
  gpucomm::python::bind_copies(module);
  gpucomm::python::bind_fingerprint(module);
  gpucomm::python::bind_health(module);
  gpucomm::python::bind_workers(module);
}
