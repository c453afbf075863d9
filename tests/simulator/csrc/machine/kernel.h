// How code that computes a kernel's result on the host tells the machine about it.
// Each `stream_handle` is a cudaStream_t. These functions take the machine's lock themselves.
#pragma once

#include <functional>
#include <vector>

#include "machine/span.h"

namespace cudasim {

struct Kernel {
  const char* name;  // must outlive the process's last report
  std::vector<Span> reads = {};
  std::vector<Span> writes = {};
  double flops = 0;
};

// What a CUDA kernel launch on this thread computes. Without it, a launch is an error.
extern thread_local std::function<void(void* stream_handle)> pending_kernel;

bool is_capturing(void* stream_handle);
// Call before computing. During capture, it keeps the bytes to put back afterwards.
void prepare_writes(void* stream_handle, const std::vector<Span>& writes);
// Call after computing. During capture, `recompute` becomes a node of the graph.
void note_kernel(void* stream_handle, const Kernel& kernel, std::function<void()> recompute);

}  // namespace cudasim
