// Misuse that one thread's calls show, before they meet those of other ranks.
#pragma once

#include "machine/machine.h"
#include "nccl/call.h"

namespace cudasim::nccl {

ncclResult_t validate(Machine& machine, const Call& call);

// The calls of one group run at the same time, even on one stream. Reports those that then race.
void check_independent(Machine& machine, const Calls& group);

}  // namespace cudasim::nccl
