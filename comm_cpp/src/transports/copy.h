#pragma once

#include "transport.h"

namespace gpucomm::transports {

// Copies within a device, or between the CPU and a GPU. What involves a GPU is only queued, on its
// current stream, and the caller must keep pinned memory alive until that is done.
void copy_on_one_stream(const Transfer& transfer);

}  // namespace gpucomm::transports
