#include "machine/kernel.h"

#include <algorithm>
#include <map>
#include <utility>

#include "machine/machine.h"

namespace cudasim {
namespace {

// A kernel is bound by its arithmetic, its device's memory or the slowest link that it uses.
void schedule_kernel(Machine& machine, Stream& stream, const Kernel& kernel) {
  double local_bytes = 0;
  std::map<std::pair<int, int>, size_t> bytes_by_route;
  const auto add_traffic = [&](int from, int to, size_t bytes) {
    if (from == to) {
      local_bytes += bytes;
    } else {
      bytes_by_route[{from, to}] += bytes;
    }
  };
  for (Span span : kernel.reads) {
    add_traffic(machine.memory.device_of(span.address), stream.device, span.bytes);
  }
  for (Span span : kernel.writes) {
    add_traffic(stream.device, machine.memory.device_of(span.address), span.bytes);
  }

  const double start_us = stream.free_at_us;
  stream.free_at_us += cost::kLatencyUs + std::max(local_bytes / cost::kHbmBytesPerUs,
                                                   kernel.flops / cost::kFlopsPerUs);
  for (const auto& [route, bytes] : bytes_by_route) {
    if (machine.suffers(Fault::kPeerStall, route.first, route.second)) {
      machine.faults.stall(stream);
    }
    const double arrival_us = machine.transfer({route.first, route.second, bytes}, start_us);
    stream.free_at_us = std::max(stream.free_at_us, arrival_us);
  }
}

}  // namespace

thread_local std::function<void(void*)> pending_kernel;

bool is_capturing(void* stream_handle) {
  LockedMachine machine;
  return machine->resolve(stream_handle).capture != nullptr;
}

void prepare_writes(void* stream_handle, const std::vector<Span>& writes) {
  LockedMachine machine;
  if (Graph* graph = machine->resolve(stream_handle).capture) {
    for (Span span : writes) {
      graph->save(span);
    }
  }
}

void note_kernel(void* stream_handle, const Kernel& kernel, std::function<void()> recompute) {
  LockedMachine machine;
  Stream& stream = machine->resolve(stream_handle);
  if (stream.capture) {
    stream.capture_work([kernel, recompute = std::move(recompute)](Stream& replays_on) {
      recompute();
      note_kernel(&replays_on, kernel, {});
    });
    return;
  }
  machine->count_launch(machine->activity.kernels);
  machine->begin_operation(stream);
  for (Span span : kernel.reads) {
    machine->races.touch(stream, span, Use::kRead, kernel.name);
  }
  for (Span span : kernel.writes) {
    machine->races.touch(stream, span, Use::kWrite, kernel.name);
  }
  schedule_kernel(*machine, stream, kernel);
}

}  // namespace cudasim
