#pragma once

#include <gpucomm/primitives.h>

namespace gpucomm {

// Who gets a tensor's own memory, in place of a copy, and when its gradient is recorded.
enum class Sharing {
  // The first rank on the tensor's device, unless a gradient is being recorded.
  kUntracked,
  // Always that rank. Gradients are recorded under `no_grad` too, since a module may turn them on
  // again and would then expect its parameters to require them.
  kReplicas,
};

// `broadcast_coalesced`, for checked arguments.
std::vector<Tensors> broadcast_in_buckets(at::TensorList tensors, Devices devices,
                                          int64_t buffer_size, Sharing sharing);

}  // namespace gpucomm
