#pragma once

#include "../transport.h"

namespace gpucomm::transports::host {

// Up to this size a copy's time is all latency, and the driver takes an upload without waiting.
inline constexpr size_t kSmallBytes = size_t{64} << 10;

// Copies between the CPU and GPUs, in pieces that pass through a bounded amount of pinned memory.
// All the GPUs' links work at once, and while the CPU copies the next piece. On return, CPU sources
// have been read and CPU targets written.
void stage(Transfers transfers);

}  // namespace gpucomm::transports::host
