// This folder defines the CUDA calls that PyTorch makes. Any other call reaches the real runtime,
// which finds no driver and returns an error.
#pragma once

#include <cuda_runtime_api.h>

namespace cudasim {

// Returns `error`, and keeps it for this thread's next cudaGetLastError().
cudaError_t fail(cudaError_t error);

}  // namespace cudasim
