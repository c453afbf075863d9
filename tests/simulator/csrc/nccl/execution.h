// Running calls that have found their match. Both functions set each call's `result`.
#pragma once

#include <map>

#include "machine/machine.h"
#include "nccl/call.h"

namespace cudasim::nccl {

// `calls` holds one call for each rank, in rank order.
void run_collective(Machine& machine, const Calls& calls);

// Pairs that are matched together overlap in time. So this leaves the streams' times alone, and
// raises their entries in `finish_us` instead.
void run_pair(Machine& machine, Call& send, Call& receive, std::map<Stream*, double>& finish_us);

}  // namespace cudasim::nccl
