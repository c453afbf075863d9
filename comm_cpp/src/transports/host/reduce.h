#pragma once

#include <gpucomm/collectives.h>

namespace gpucomm::transports::host {

// Reduces flat CPU tensors into each of `totals`, on PyTorch's threads. It reads each term once and
// writes each total once, and 16-bit floats are rounded once. A total may be one of the terms.
void reduce(at::TensorList terms, at::TensorList totals, Reduction op);

}  // namespace gpucomm::transports::host
