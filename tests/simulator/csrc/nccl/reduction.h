#pragma once

#include <vector>

#include "nccl/call.h"

namespace cudasim::nccl {

// Reduces the inputs of all ranks, in rank order. It rounds after every step, as a ring does.
std::vector<char> reduce_inputs(const Calls& calls);

}  // namespace cudasim::nccl
