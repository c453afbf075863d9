#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace cudasim::kernels {

// Calls the operator on a stack of host arguments, and bridges the ways in which its CPU kernel
// differs from its CUDA kernel. Random numbers derive from `device_generator`.
void call_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                     const at::Generator& device_generator);

}  // namespace cudasim::kernels
