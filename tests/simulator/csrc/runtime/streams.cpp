// Creating streams, and waiting for them on the host.
#include "runtime/capture_rules.h"

namespace cudasim {
extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned /*flags*/,
                                         int /*priority*/) {
  LockedMachine machine;
  machine->activity.note_device(current_device);
  *handle =
      reinterpret_cast<cudaStream_t>(new Stream{.id = kUnusedStream, .device = current_device});
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

// The stream lives on, because the history of the memory it used refers to it.
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  LockedMachine machine;
  const Stream& stream = machine->resolve(handle);
  if (stream.capture) {
    return spoil(*stream.capture);
  }
  if (const cudaError_t error = check_unsafe_call(*machine)) {
    return error;
  }
  machine->activity.note_device(stream.device);
  machine->wait_on_host(stream.seen, stream.free_at_us);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  static int polls = 0;
  LockedMachine machine;
  const Stream& stream = machine->resolve(handle);
  if (stream.capture) {
    return spoil(*stream.capture);
  }
  if (const cudaError_t error = check_unsafe_call(*machine)) {
    return error;
  }
  if (machine->host_seen.covers(stream.seen)) {
    return cudaSuccess;
  }
  if (machine->faults.holds_up(stream.seen) || ++polls <= kPollsBeforeReady) {
    return fail(cudaErrorNotReady);
  }
  polls = 0;
  machine->learn_on_host(stream.seen);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace cudasim
