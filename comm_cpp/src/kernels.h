// The CPU and CUDA kernels of the ops. They check that the tensors agree, reduce every dtype and
// layout to the few that transports know, and hand over to one.
#pragma once

#include "ops.h"

namespace gpucomm::kernels {

decltype(ops::broadcast_) broadcast_;
decltype(ops::scatter_) scatter_;
decltype(ops::gather_) gather_;
decltype(ops::reduce_add_) reduce_add_;
decltype(ops::all_reduce_) all_reduce_;
decltype(ops::broadcast_coalesced) broadcast_coalesced;
decltype(ops::reduce_add_coalesced) reduce_add_coalesced;

}  // namespace gpucomm::kernels
