// Allocating device memory and pinned memory.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "runtime/capture_rules.h"

namespace cudasim {
namespace {

constexpr size_t kPageBytes = 4096;
// Marking all of a huge allocation as unwritten would make the system commit all its pages.
constexpr size_t kMaxMarkedBytes = size_t{32} << 20;

cudaError_t allocate(void** pointer, size_t bytes, int device) {
  LockedMachine machine;
  if (const cudaError_t error = check_unsafe_call(*machine)) {
    return error;
  }
  if (bytes > machine->free_bytes(device)) {
    return fail(cudaErrorMemoryAllocation);
  }
  *pointer = std::aligned_alloc(kPageBytes, (bytes / kPageBytes + 1) * kPageBytes);
  std::memset(*pointer, kUnwrittenByte, std::min(bytes, kMaxMarkedBytes));
  machine->memory.add({*pointer, bytes}, device);
  machine->memory.find(*pointer)->is_for_graphs =
      std::ranges::any_of(machine->streams, [](const Stream* stream) {
        return stream->capture && stream->capture->thread == std::this_thread::get_id();
      });
  machine->activity.note_device(device);
  ++machine->activity.allocations;
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  LockedMachine machine;
  if (const cudaError_t error = check_unsafe_call(*machine)) {
    return error;
  }
  machine->wait_for_device(current_device);
  if (const auto span = machine->memory.remove(pointer)) {
    machine->loans.end_overlapping(*span);
    std::free(pointer);
  }
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, current_device);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return allocate(pointer, bytes, kHost);
}

cudaError_t cudaFree(void* pointer) { return release(pointer); }

cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = LockedMachine()->free_bytes(current_device);
  *total_bytes = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  LockedMachine machine;
  *attributes = {};
  if (const Allocation* allocation = machine->memory.find(pointer)) {
    const bool is_pinned = allocation->device == kHost;
    attributes->type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = is_pinned ? 0 : allocation->device;
    attributes->devicePointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

}  // extern "C"
}  // namespace cudasim
