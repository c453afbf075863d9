#pragma once

#include <gpucomm/primitives.h>

namespace gpucomm::transports::host {

// Sums flat CPU tensors, on PyTorch's threads. It reads each term once and writes once, and 16-bit
// floats are rounded once. `total` may be one of the terms.
void sum(at::TensorList terms, const at::Tensor& total);

}  // namespace gpucomm::transports::host
