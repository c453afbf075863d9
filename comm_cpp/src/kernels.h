// The CPU and CUDA kernels of the ops. They check that the tensors agree, reduce every dtype and
// layout to the few that transports know, and hand over to one.
#pragma once

#include "checks.h"
#include "ops.h"

namespace gpucomm::kernels {

// Follows a kernel's checks. If there is anything to send, it reserves the tensors' memory for the
// current streams and returns true.
bool begin(const Check& check, at::TensorList inputs, at::TensorList out);

decltype(ops::broadcast_) broadcast_;
decltype(ops::scatter_) scatter_;
decltype(ops::gather_) gather_;
decltype(ops::reduce_add_) reduce_add_;
decltype(ops::all_reduce_) all_reduce_;
decltype(ops::all_gather_into_tensor_) all_gather_into_tensor_;
decltype(ops::reduce_scatter_) reduce_scatter_;
decltype(ops::all_to_all_single_) all_to_all_single_;
decltype(ops::broadcast_coalesced) broadcast_coalesced;
decltype(ops::reduce_add_coalesced) reduce_add_coalesced;

}  // namespace gpucomm::kernels
