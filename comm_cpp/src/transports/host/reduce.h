// Work on CPU tensors that are dense and have one order of elements. It runs on PyTorch's threads,
// reads each input once and writes each result once.
#pragma once

#include <gpucomm/collectives.h>

namespace gpucomm::transports::host {

// 16-bit floats are rounded once. A total may be one of the terms.
void reduce(at::TensorList terms, at::TensorList totals, Reduction op);

void copy(const at::Tensor& source, at::TensorList targets);

}  // namespace gpucomm::transports::host
