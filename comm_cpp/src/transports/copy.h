#pragma once

#include "../layout.h"
#include "transport.h"

namespace gpucomm::transports {

// Copies within a device, or between the CPU and a GPU. What involves a GPU is only queued, on its
// current stream, and the caller must keep pinned memory alive until that is done.
void copy_on_one_stream(const Transfer& transfer);

// The same transfer between dense tensors that are laid out alike, so that it can go as bytes.
Transfer made_dense(const Transfer& transfer, Landings& landings);

}  // namespace gpucomm::transports
