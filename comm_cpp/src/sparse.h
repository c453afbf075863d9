// Sparse COO tensors travel as their indices and values.
#pragma once

#include <gpucomm/collectives.h>

namespace gpucomm::sparse {

bool any(at::TensorList tensors);

// Made of the public `scatter` and `gather`, which record its gradient.
Tensors all_to_all(at::TensorList tensors, const SplitSizes& splits);

// The rest record no gradient.
Tensors broadcast(const at::Tensor& tensor, Devices devices);
Tensors scatter(const at::Tensor& tensor, Devices devices, at::IntArrayRef sizes, int64_t dim);
at::Tensor gather(at::TensorList tensors, int64_t dim, at::Device destination);

// At least one input is sparse. The sum is dense if any is dense.
at::Tensor reduce_add(at::TensorList inputs, at::Device destination);

}  // namespace gpucomm::sparse
