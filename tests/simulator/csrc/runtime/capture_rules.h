// The calls that a capture forbids. One of them spoils the capture, which then cannot be ended
// well.
#pragma once

#include "machine/machine.h"
#include "runtime/errors.h"

namespace cudasim {

inline thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

inline cudaError_t spoil(Graph& capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture.is_spoiled = true;
  return fail(error);
}

// For a call that may wait for a device, whatever stream or event it names.
inline cudaError_t check_unsafe_call(Machine& machine) {
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) {
    return cudaSuccess;
  }
  for (const Stream* stream : machine.streams) {
    if (Graph* capture = stream->capture) {
      const bool forbids =
          capture->thread == std::this_thread::get_id()
              ? capture->binds_own_thread
              : capture->binds_all_threads && thread_capture_mode == cudaStreamCaptureModeGlobal;
      if (forbids) {
        return spoil(*capture);
      }
    }
  }
  return cudaSuccess;
}

}  // namespace cudasim
