#pragma once

#include <gpucomm/primitives.h>

namespace gpucomm {

// The sum of dense `tensors`, on each one's device. Differentiable, with one node over all ranks.
Tensors all_reduce(at::TensorList tensors);

}  // namespace gpucomm
