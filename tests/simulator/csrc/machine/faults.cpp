// What cudasim/_faults.py calls through ctypes.
#include "machine/machine.h"

namespace cudasim {
extern "C" {

void cudasim_begin_fault(Fault fault, int from, int to) {
  LockedMachine()->faults.active.insert({fault, from, to});
}

void cudasim_end_fault(Fault fault, int from, int to) {
  LockedMachine machine;
  machine->faults.active.erase({fault, from, to});
  if (fault == Fault::kPeerStall || fault == Fault::kNcclStall) {
    machine->faults.stalled.clear();
  }
  machine->faults.changed.notify_all();
}

// A negative `spare_bytes` lifts the limit.
void cudasim_limit_memory(int device, int64_t spare_bytes) {
  LockedMachine machine;
  if (spare_bytes < 0) {
    machine->faults.memory_limits.erase(device);
  } else {
    machine->faults.memory_limits[device] = machine->memory.bytes_on(device) + spare_bytes;
  }
}

void cudasim_count_held(int64_t* counts) {
  LockedMachine machine;
  counts[0] = 0;
  for (int device = 0; device < machine->device_count; ++device) {
    counts[0] += machine->memory.bytes_on(device);
  }
  counts[1] = machine->memory.bytes_on(kHost);
  counts[2] = machine->live_events;
  counts[3] = machine->live_communicators;
}

}  // extern "C"
}  // namespace cudasim
