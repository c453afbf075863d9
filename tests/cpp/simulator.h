// The simulator, for a C++ program that inherits the environment of tests/simulator/run.py.
#pragma once

#include <ATen/Context.h>
#include <dlfcn.h>
#include <torch/csrc/jit/codegen/fuser/interface.h>

#include <cstdlib>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace cudasim {

inline bool is_present() { return std::getenv("CUDASIM_KERNELS") != nullptr; }

inline void install_if_present() {
  if (is_present()) {
    void* kernels = dlopen(std::getenv("CUDASIM_KERNELS"), RTLD_NOW);
    TORCH_CHECK(kernels, dlerror());
    reinterpret_cast<void (*)()>(dlsym(kernels, "cudasim_install_kernels"))();
    at::globalContext().setUserEnabledCuDNN(false);
    torch::jit::overrideCanFuseOnGPU(false);  // it would generate CUDA kernels
  }
}

struct Report {
  std::vector<std::string> races;
  std::map<std::string, double> counts;

  double device_calls() {
    return counts["kernels"] + counts["copies"] + counts["nccl_launches"] + counts["event_calls"];
  }
};

// Everything since the last report. Empty without the simulator.
inline Report take_report() {
  Report report;
  if (is_present()) {
    const auto take =
        reinterpret_cast<const char* (*)()>(dlsym(RTLD_DEFAULT, "cudasim_take_report"));
    std::istringstream lines(take());
    for (std::string name, value; std::getline(lines, name, '\t') && std::getline(lines, value);) {
      if (name == "race") {
        report.races.push_back(value);
      } else {
        report.counts[name] = std::stod(value);
      }
    }
  }
  return report;
}

}  // namespace cudasim
