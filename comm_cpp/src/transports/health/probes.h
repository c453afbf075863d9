// Sends known data along a route, and looks at what arrives. These block for as long as it takes,
// and change the thread's current device, so each needs a thread of its own.
#pragma once

#include "health.h"

namespace gpucomm::transports::health {

constexpr Verdict kSoundPair{State::kSound, "a test copy arrived intact"};

Verdict probe_copies(at::Device source, at::Device target);
Verdict probe_nccl(const nccl::GpuSet& gpus);

}  // namespace gpucomm::transports::health
