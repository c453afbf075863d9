// Sparse COO tensors travel as their indices and values. Nothing here records a gradient.
#pragma once

#include <gpucomm/primitives.h>

namespace gpucomm::sparse {

Tensors broadcast(const at::Tensor& tensor, Devices devices);
Tensors scatter(const at::Tensor& tensor, Devices devices, at::IntArrayRef sizes, int64_t dim);
at::Tensor gather(at::TensorList tensors, int64_t dim, at::Device destination);

// At least one input is sparse. The sum is dense if any is dense.
at::Tensor reduce_add(at::TensorList inputs, at::Device destination);

}  // namespace gpucomm::sparse
