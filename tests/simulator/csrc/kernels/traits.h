// What an operator's CUDA kernel does that its schema does not say.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string_view>
#include <vector>

namespace cudasim::kernels {

// The name without its namespace or overload, as each `name` below is: "add" for aten::add.out.
std::string_view short_name(const c10::FunctionSchema& schema);

// Whether its CUDA implementation only allocates, makes a view or copies, and so runs as it is.
bool launches_no_kernel(std::string_view name);
// Whether it has one implementation for all devices, which picks a cuDNN or CUDA-only backend.
bool chooses_cuda_backend(const c10::FunctionSchema& schema);
// Whether its kernel for sparse tensors is simulated too.
bool has_sparse_kernel(std::string_view name);

bool writes_argument(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments,
                     size_t index);
// Whether that argument may be a CPU tensor while the others are on a device.
bool accepts_host_argument(const c10::FunctionSchema& schema, size_t index);
// Whether it makes the host wait for its stream, to learn a value or a size.
bool waits_for_stream(const c10::OperatorHandle& op, const torch::jit::Stack& arguments);
// Counts matrix products only. Any other kernel is taken to be bound by memory.
double flops_of(std::string_view name, const std::vector<at::Tensor>& operands);

}  // namespace cudasim::kernels
