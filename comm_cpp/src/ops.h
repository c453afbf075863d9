// The dispatcher ops, which is where the profiler and `__torch_dispatch__` see a call.
// They take dense tensors, and kernels.h implements them.
#pragma once

#include <gpucomm/primitives.h>

#include <string_view>

namespace gpucomm::ops {

void broadcast_(const at::Tensor& tensor, at::TensorList out);
void scatter_(const at::Tensor& tensor, at::TensorList out, int64_t dim);
void gather_(at::TensorList tensors, const at::Tensor& out, int64_t dim);
void reduce_add_(at::TensorList inputs, const at::Tensor& out);
void all_reduce_(at::TensorList tensors, at::TensorList out, std::string_view op);
void all_gather_into_tensor_(at::TensorList tensors, at::TensorList out);
void reduce_scatter_(at::TensorList tensors, at::TensorList out, std::string_view op);
void all_to_all_single_(at::TensorList tensors, at::TensorList out,
                        at::OptionalSymIntArrayRef split_sizes);

// These take checked arguments, and allocate: their results are views of their buffers. Lists over
// ranks are concatenated: all of rank 0's tensors come first.
Tensors broadcast_coalesced(at::TensorList tensors, std::vector<at::Device> devices,
                            int64_t buffer_size);
Tensors reduce_add_coalesced(at::TensorList inputs, int64_t ranks, at::Device destination,
                             int64_t buffer_size);

}  // namespace gpucomm::ops
