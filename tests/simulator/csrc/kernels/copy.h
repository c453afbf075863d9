#pragma once

#include <ATen/core/Tensor.h>

namespace cudasim::kernels {

// PyTorch's own CUDA copy_, so that its choice of streams and its barriers between devices are the
// real ones. Only the kernel that it launches for a strided or converting copy is replaced.
at::Tensor& copy_(at::Tensor& self, const at::Tensor& source, bool non_blocking);

}  // namespace cudasim::kernels
