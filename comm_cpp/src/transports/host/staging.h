#pragma once

#include "../transport.h"

namespace gpucomm::transports::host {

// Copies between the CPU and GPUs, in pieces that pass through a bounded amount of pinned memory.
// All the GPUs' links work at once, and while the CPU copies the next piece. On return, CPU sources
// have been read and CPU targets written.
void stage(Transfers transfers);

}  // namespace gpucomm::transports::host
