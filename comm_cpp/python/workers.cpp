#include "../src/replicas/workers.h"

#include <chrono>

#include "bindings.h"

namespace gpucomm::python {
namespace {

using Task = std::shared_future<void>;

Task start_job(Workers& workers, py::function job, const std::vector<at::Device>& devices) {
  // A bare pointer, so that the reference is dropped only where the GIL is held.
  const auto run = [function = job.release()] {
    const py::gil_scoped_acquire gil;
    py::reinterpret_steal<py::function>(function)();
  };
  return workers.start(run, devices);
}

// Python runs signal handlers only when asked to, so the wait is cut up to let Ctrl-C through.
bool wait_for_task(const Task& task, std::optional<double> timeout) {
  using Clock = std::chrono::steady_clock;
  const auto started = Clock::now();
  while (!timeout || Clock::now() - started < std::chrono::duration<double>(*timeout)) {
    if (const py::gil_scoped_release no_gil;
        task.wait_for(std::chrono::milliseconds(50)) == std::future_status::ready) {
      task.get();
      return true;
    }
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
  return false;
}

}  // namespace

void bind_workers(py::module_& module) {
  module.def("lanes_of", [](const std::vector<at::Device>& devices) { return lanes_of(devices); });
  py::class_<Task>(module, "Task").def("wait", wait_for_task, py::arg("timeout") = py::none());
  py::class_<Workers>(module, "Workers").def(py::init()).def("start", start_job);
}

}  // namespace gpucomm::python
