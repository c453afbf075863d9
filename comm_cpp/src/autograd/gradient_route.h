// How gradients return from the ranks' copies of a bucket to the tensors that were broadcast:
//
//   sources <- Deliver <- Reduce (all ranks) <- Pack (one for each rank) <- copies
//
// The engine synchronises every tensor that crosses devices, so only flat buffers cross. The nodes
// share no mutable state, so any number of backward passes may run through them at once.
#pragma once

#include "../buckets.h"

namespace gpucomm::autograd {

// Gives `copies[rank][slot.index]` a history that leads to `sources[slot.index]`, for each slot.
// A copy that is the source itself is first replaced by another tensor over the same memory.
void route_gradients(Bucket bucket, at::TensorList sources, std::vector<Tensors>& copies);

}  // namespace gpucomm::autograd
