// How gradients return from the ranks' copies of a bucket to the tensors that were broadcast:
//
//   sources <- Deliver <- Reduce (all ranks) <- Pack (one for each rank) <- copies
//
// The engine synchronises every tensor that crosses devices, so only flat buffers cross. The nodes
// share no mutable state, so any number of backward passes may run through them at once.
#pragma once

#include "../buckets.h"

namespace gpucomm::autograd {

// Shares memory and the version counter, as `detach` does, and may take a history of its own.
at::Tensor twin_of(const at::Tensor& tensor);

// Gives `copies[rank][slot.index]` a history that leads to `sources[slot.index]`, for each slot.
void route_gradients(Bucket bucket, at::TensorList sources, at::ArrayRef<Tensors> copies);

}  // namespace gpucomm::autograd
