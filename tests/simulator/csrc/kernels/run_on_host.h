#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace cudasim::kernels {

// A boxed kernel for any CUDA operator. It runs the CPU kernel on aliases of the CUDA tensors, and
// tells the machine of one launch on the current stream.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace cudasim::kernels
