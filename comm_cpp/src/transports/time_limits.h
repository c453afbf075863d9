// No wait of the host lasts for ever, since a broken route may never finish a transfer.
#pragma once

#include <chrono>

#include "../streams.h"

namespace gpucomm::transports {

using Seconds = std::chrono::duration<double>;

// The value of an environment variable, or `fallback` if it is not set.
Seconds time_limit(const char* variable, Seconds fallback);

// Each blocks the host until the work has finished, or raises after GPUCOMM_WAIT_TIMEOUT.
void finish(const c10::Event& event);
void finish(c10::Stream stream);

}  // namespace gpucomm::transports
