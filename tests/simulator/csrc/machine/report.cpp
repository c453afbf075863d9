// What cudasim/_report.py calls through ctypes.
#include <algorithm>
#include <ostream>
#include <sstream>
#include <string>
#include <utility>

#include "machine/machine.h"

namespace cudasim {
namespace {

// Moves the host's time on to the end of all enqueued work, so that reports do not overlap.
double take_elapsed_us(Machine& machine) {
  static double last_report_us = 0;
  for (const Stream* stream : machine.streams) {
    machine.host_us = std::max(machine.host_us, stream->free_at_us);
  }
  return machine.host_us - std::exchange(last_report_us, machine.host_us);
}

template <typename Value>
void write_line(std::ostream& text, const char* name, const Value& value) {
  text << name << '\t' << value << '\n';
}

void write_activity(std::ostream& text, const Activity& activity) {
  write_line(text, "kernels", activity.kernels);
  write_line(text, "copies", activity.copies);
  write_line(text, "graph_launches", activity.graph_launches);
  write_line(text, "event_calls", activity.event_calls);
  write_line(text, "nccl_launches", activity.nccl_launches);
  write_line(text, "nccl_collectives", activity.nccl_collectives);
  write_line(text, "nccl_pairs", activity.nccl_pairs);
  write_line(text, "nccl_inits", activity.nccl_inits);
  write_line(text, "host_waits", activity.host_waits);
  write_line(text, "allocations", activity.allocations);
  write_line(text, "bytes_local", activity.bytes_local);
  write_line(text, "bytes_peer", activity.bytes_peer);
  write_line(text, "bytes_from_host", activity.bytes_from_host);
  write_line(text, "bytes_to_host", activity.bytes_to_host);
  for (int device : activity.devices) {
    write_line(text, "device", device);
  }
}

}  // namespace

// Returns lines of "name<tab>value", which stay valid until the same thread calls again.
extern "C" const char* cudasim_take_report() {
  thread_local std::string report;
  LockedMachine machine;
  machine->loans.end_changed();

  std::ostringstream text;
  text << std::fixed;
  write_line(text, "modelled_us", take_elapsed_us(*machine));
  write_activity(text, std::exchange(machine->activity, {}));
  for (const std::string& race : machine->races.take()) {
    write_line(text, "race", race);
  }
  report = text.str();
  return report.c_str();
}

extern "C" void cudasim_touch_from_host(const void* address, size_t bytes, int writes) {
  LockedMachine machine;
  const Use use = writes ? Use::kWrite : Use::kRead;
  machine->races.touch_from_host(machine->host_seen, {address, bytes}, use);
}

}  // namespace cudasim
