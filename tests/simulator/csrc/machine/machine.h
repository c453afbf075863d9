// The simulated node. Work runs on host memory at the moment it is enqueued. Vector clocks say
// whether a real node could have run it in another order; a cost model says when it would finish.
#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "machine/activity.h"
#include "machine/cost.h"
#include "machine/faults.h"
#include "machine/loans.h"
#include "machine/memory.h"
#include "machine/races.h"
#include "machine/stream.h"

namespace cudasim {

extern thread_local int current_device;
// Whether this thread is inside a graph launch.
extern thread_local bool is_replaying;

int integer_setting(const char* environment_variable, int fallback);

// Only the const members may be used without holding `mutex`; see LockedMachine.
class Machine {
 public:
  static Machine& get();

  Stream& new_stream(int device);
  // The stream behind a cudaStream_t. The special handles all mean `device`'s default stream.
  Stream& resolve(void* handle, int device = current_device);
  bool is_default(const Stream& stream) const { return stream.id < size_t(device_count); }

  // Whether a transfer between these two is between GPUs, and has this fault.
  bool suffers(Fault fault, int from, int to) {
    return from != to && from != kHost && to != kHost && faults.has(fault, from, to);
  }
  size_t free_bytes(int device);

  // Charges the host for one launch, unless it is part of a graph's.
  void count_launch(int64_t& counter);
  // Starts the stream's next operation, which follows all that the host has waited for.
  void begin_operation(Stream& stream);
  // Counts and schedules the transfer, and returns the time at which it ends.
  double transfer(const Transfer& transfer, double ready_us);

  // The host finds, without blocking, that the work in `seen` has finished.
  void learn_on_host(const Clock& seen);
  // The host blocks until the work in `seen` finishes, at `finish_us`.
  void wait_on_host(Clock seen, double finish_us);
  void wait_for_device(int device);

  const std::vector<int> visible;  // each device's number on the node, by CUDA_VISIBLE_DEVICES
  const int device_count;
  const bool peer_access;

  std::recursive_mutex mutex;
  std::vector<Stream*> streams;  // never freed; the first device_count are the default streams
  Memory memory;
  RaceDetector races{memory};
  Loans loans{memory, races};
  Activity activity;
  Faults faults;
  int64_t live_events = 0;
  int64_t live_communicators = 0;
  Clock host_seen;  // shared by all threads, as is host_us
  double host_us = 0;

 private:
  Machine();

  Interconnect interconnect_{peer_access};
};

// A pointer to the machine that holds its mutex.
class LockedMachine {
 public:
  Machine* operator->() const { return &machine_; }
  Machine& operator*() const { return machine_; }

 private:
  Machine& machine_ = Machine::get();
  std::lock_guard<std::recursive_mutex> lock_{machine_.mutex};
};

}  // namespace cudasim
