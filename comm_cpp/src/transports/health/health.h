// Whether a route delivers what it is given. Some boards advertise peer access and then deliver
// zeros, or hang. So each route carries known data once, before it carries any of the caller's.
//
// A check touches only the GPUs that it is about, and waits for no work of the caller's. One that
// outlasts its time limit raises. All functions are thread-safe.
#pragma once

#include "../nccl/clique.h"

namespace gpucomm::transports::health {

// From best to worst.
enum class State {
  kSound,
  kDisabled,     // by the user's choice, so it gets no warning
  kUnavailable,  // in this process
  kFailed,       // with an error
  kWrong,        // and silently so
};

struct Verdict {
  State state;
  const char* reason;  // lasts as long as the process
};

// Of direct copies in one direction between two different GPUs.
Verdict check_pair(at::Device source, at::Device target);

// Whether PyTorch's own copy between any two devices can be trusted. Checks them if need be.
bool is_direct(at::Device source, at::Device target);

// The worst of all pairs. Raises if one is unchecked while a graph is being captured.
Verdict check_pairs(const nccl::GpuSet& gpus);

// Connects the GPUs, if NCCL can be used at all. They stay connected only if the verdict is sound.
Verdict check_nccl(const nccl::GpuSet& gpus);

// Sends warnings to `sink`, which may throw, and not to PyTorch's handler.
void redirect_warnings(void (*sink)(const std::string&));

// Drops all verdicts and communicators, so that the next calls check and warn again. No other
// thread may be in a call.
void forget();

}  // namespace gpucomm::transports::health
