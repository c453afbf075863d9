// Collecting a thread's calls into a group, and matching them with those of the other ranks.
#pragma once

#include "nccl/call.h"

namespace cudasim::nccl {

// Adds the call to this thread's open group. With none open, launches it as a group of one.
ncclResult_t enqueue(Call call, cudaStream_t stream);

}  // namespace cudasim::nccl
