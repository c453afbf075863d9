#include "machine/machine.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <sstream>

namespace cudasim {

thread_local int current_device = 0;
thread_local bool is_replaying = false;

int integer_setting(const char* environment_variable, int fallback) {
  const char* text = std::getenv(environment_variable);
  return text ? std::atoi(text) : fallback;
}

// As in CUDA, the list ends at the first entry that is not a device's index.
static std::vector<int> visible_devices(int on_node) {
  std::vector<int> devices;
  const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!setting) {
    devices.resize(on_node);
    std::iota(devices.begin(), devices.end(), 0);
    return devices;
  }
  std::istringstream list(setting);
  for (int device; list >> device && device >= 0 && device < on_node; list.ignore()) {
    devices.push_back(device);
  }
  return devices;
}

Machine& Machine::get() {
  static auto* machine = new Machine;  // never destroyed: torch frees memory during exit
  return *machine;
}

Machine::Machine()
    : visible(visible_devices(integer_setting("CUDASIM_DEVICES", 4))),
      device_count(static_cast<int>(visible.size())),
      peer_access(integer_setting("CUDASIM_P2P", 1)) {
  if (peer_access && integer_setting("CUDASIM_BROKEN_P2P", 0)) {
    faults.active.insert({Fault::kPeerZeros, kAnyDevice, kAnyDevice});
  }
  for (int device = 0; device < device_count; ++device) {
    new_stream(device);
  }
}

Stream& Machine::new_stream(int device) {
  streams.push_back(new Stream{.id = streams.size(), .device = device});
  return *streams.back();
}

Stream& Machine::resolve(void* handle, int device) {
  // Null, cudaStreamLegacy and cudaStreamPerThread are 0, 1 and 2.
  const bool is_special = reinterpret_cast<uintptr_t>(handle) <= 2;
  Stream& stream = is_special ? *streams[device] : *static_cast<Stream*>(handle);
  if (stream.id == kUnusedStream) {
    stream.id = streams.size();
    streams.push_back(&stream);
  }
  return stream;
}

size_t Machine::free_bytes(int device) {
  const auto limit = faults.memory_limits.find(device);
  const size_t capacity = limit == faults.memory_limits.end() ? kDeviceBytes : limit->second;
  return capacity - std::min(capacity, memory.bytes_on(device));
}

void Machine::count_launch(int64_t& counter) {
  if (!is_replaying) {
    host_us += cost::kLaunchUs;
    ++counter;
  }
}

void Machine::begin_operation(Stream& stream) {
  activity.note_device(stream.device);
  stream.seen.join(host_seen);
  stream.seen.tick(stream.id);
  stream.free_at_us = std::max(stream.free_at_us, host_us);
}

double Machine::transfer(const Transfer& transfer, double ready_us) {
  activity.note_transfer(transfer);
  return interconnect_.schedule(transfer, ready_us);
}

void Machine::learn_on_host(const Clock& seen) {
  host_seen.join(seen);
  loans.end_finished(host_seen);
}

void Machine::wait_on_host(Clock seen, double finish_us) {
  faults.changed.wait(mutex, [&] { return !faults.holds_up(seen); });
  learn_on_host(seen);
  host_us = std::max(host_us, finish_us);
  ++activity.host_waits;
}

void Machine::wait_for_device(int device) {
  Clock seen;
  double finish_us = 0;
  for (const Stream* stream : streams) {
    if (stream->device == device) {
      seen.join(stream->seen);
      finish_us = std::max(finish_us, stream->free_at_us);
    }
  }
  wait_on_host(seen, finish_us);
}

}  // namespace cudasim
