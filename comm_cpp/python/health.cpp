#include "../src/transports/health/health.h"

#include "../src/checks.h"
#include "../src/transports/transport.h"
#include "bindings.h"

namespace gpucomm::python {
namespace {

namespace health = transports::health;

// The state's name, and the reason.
std::pair<std::string, std::string> described(const health::Verdict& verdict) {
  constexpr std::array kNames{"sound", "disabled", "unavailable", "failed", "wrong"};
  return {kNames[static_cast<size_t>(verdict.state)], verdict.reason};
}

std::vector<at::Device> distinct_gpus(const std::vector<at::Device>& requested) {
  const Check check("health");
  const auto devices = check.devices(requested);
  check.that(std::ranges::all_of(devices, &at::Device::is_cuda) &&
                 nccl::GpuSet(devices).size() == devices.size(),
             "devices are ", Devices(devices), ", but must be distinct GPUs");
  return devices;
}

// PyTorch's handler reaches Python only from calls that have installed it. It also raises from a
// destructor when warnings are errors, on which GCC 12 frees the call's result twice.
void warn_in_python(const std::string& text) {
  const py::gil_scoped_acquire gil;
  constexpr int kCallerOfOurFunction = 2;
  if (PyErr_WarnEx(PyExc_UserWarning, text.c_str(), kCallerOfOurFunction) != 0) {
    throw py::error_already_set();
  }
}

}  // namespace

void bind_health(py::module_& parent) {
  health::redirect_warnings(warn_in_python);
  auto module = parent.def_submodule("health");
  const auto def = [&](const char* name, auto function) {
    module.def(name, torch::wrap_pybind_function_no_gil(std::move(function)));
  };
  def("check_pair", [](at::Device source, at::Device target) {
    const auto gpus = distinct_gpus({source, target});
    return described(health::check_pair(gpus[0], gpus[1]));
  });
  def("check_nccl", [](const std::vector<at::Device>& devices) {
    return described(health::check_nccl(nccl::GpuSet(distinct_gpus(devices))));
  });
  def("forget", [] { health::forget(); });
  def("take_transports", [] { return transports::take_transports_used(); });
}

}  // namespace gpucomm::python
