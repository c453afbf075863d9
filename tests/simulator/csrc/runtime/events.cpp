// Events: snapshots of a stream's clock, which other streams and the host can wait for.
#include <algorithm>
#include <memory>

#include "runtime/capture_rules.h"

namespace cudasim {
namespace {

struct Event {
  int device = 0;
  // The rest describes its latest record.
  Stream* stream = nullptr;
  Clock seen = {};
  double finish_us = 0;
  uint64_t earlier_polls = 0;  // the stream's event_polls at that time
  Graph* capture = nullptr;
  std::shared_ptr<Event> stand_in = {};  // what a replay of `capture` records in its place
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

// For an external event, which the caller keeps alive for as long as the graph.
std::shared_ptr<Event> borrow(Event& event) {
  return {&event, [](Event*) {}};
}

void count_event_call(Machine& machine) {
  machine.host_us += cost::kEventCallUs;
  ++machine.activity.event_calls;
}

void note_awaited(Machine& machine, const Event& event) {
  if (event.stream) {
    machine.activity.note_device(event.stream->device);
  }
}

void record(Machine& machine, Event& event, Stream& stream) {
  machine.activity.note_device(stream.device);
  event = {.device = event.device,
           .stream = &stream,
           .seen = stream.capture ? stream.captured : stream.seen,
           .finish_us = std::max(stream.free_at_us, machine.host_us),
           .earlier_polls = stream.event_polls,
           .capture = stream.capture};
}

void wait(Machine& machine, const Event& event, Stream& stream) {
  machine.activity.note_device(stream.device);
  note_awaited(machine, event);
  stream.seen.join(event.seen);
  stream.free_at_us = std::max(stream.free_at_us, event.finish_us);
}

void capture_record(std::shared_ptr<Event> event, Stream& stream) {
  stream.capture_ordering([event](Stream& replays_on) {
    LockedMachine machine;
    record(*machine, *event, replays_on);
  });
}

void capture_wait(std::shared_ptr<Event> event, Stream& stream) {
  stream.capture_ordering([event](Stream& replays_on) {
    LockedMachine machine;
    wait(*machine, *event, replays_on);
  });
}

// Waiting for an event that was recorded under capture draws the stream into that capture.
cudaError_t wait_for_captured(Machine& machine, const Event& event, Stream& stream) {
  const bool capture_has_ended = event.stream->capture != event.capture;
  if (capture_has_ended) {
    return cudaSuccess;  // the event stands for no work
  }
  if (machine.is_default(stream)) {
    return spoil(*event.capture, cudaErrorStreamCaptureImplicit);
  }
  if (!stream.capture) {
    stream.capture = event.capture;
    stream.branch = &machine.new_stream(stream.device);
  }
  stream.captured.join(event.seen);
  capture_wait(event.stand_in, stream);
  return cudaSuccess;
}

cudaError_t refuse_captured(const Event& event) {
  const bool is_under_way = event.stream->capture == event.capture;
  return is_under_way ? spoil(*event.capture, cudaErrorCapturedEvent)
                      : fail(cudaErrorCapturedEvent);
}

}  // namespace

extern "C" {

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned /*flags*/) {
  LockedMachine machine;
  count_event_call(*machine);
  ++machine->live_events;
  *handle = reinterpret_cast<cudaEvent_t>(new Event{.device = current_device});
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  --LockedMachine()->live_events;
  delete reinterpret_cast<Event*>(handle);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream_handle,
                                     unsigned flags) {
  LockedMachine machine;
  Stream& stream = machine->resolve(stream_handle);
  Event& event = event_of(handle);
  if (event.device != stream.device) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  count_event_call(*machine);
  if (stream.capture && flags == cudaEventRecordExternal) {
    capture_record(borrow(event), stream);
    return cudaSuccess;
  }
  record(*machine, event, stream);
  if (stream.capture) {
    event.stand_in = std::make_shared<Event>();
    capture_record(event.stand_in, stream);
  }
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  return cudaEventRecordWithFlags(handle, stream_handle, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t handle, unsigned flags) {
  LockedMachine machine;
  Stream& stream = machine->resolve(stream_handle);
  Event& event = event_of(handle);
  count_event_call(*machine);
  if (stream.capture && flags == cudaEventWaitExternal) {
    capture_wait(borrow(event), stream);
    return cudaSuccess;
  }
  if (event.capture) {
    return wait_for_captured(*machine, event, stream);
  }
  if (stream.capture && !machine->host_seen.covers(event.seen)) {
    return spoil(*stream.capture, cudaErrorStreamCaptureIsolation);
  }
  wait(*machine, event, stream);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  LockedMachine machine;
  const Event& event = event_of(handle);
  if (event.capture) {
    return refuse_captured(event);
  }
  if (const cudaError_t error = check_unsafe_call(*machine)) {
    return error;
  }
  if (machine->host_seen.covers(event.seen)) {
    return cudaSuccess;
  }
  // Polls of its stream's other events count too, or an allocator's queue would grow for ever.
  if (machine->faults.holds_up(event.seen) ||
      ++event.stream->event_polls <= event.earlier_polls + kPollsBeforeReady) {
    return fail(cudaErrorNotReady);
  }
  machine->learn_on_host(event.seen);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  LockedMachine machine;
  const Event& event = event_of(handle);
  if (event.capture) {
    return refuse_captured(event);
  }
  if (const cudaError_t error = check_unsafe_call(*machine)) {
    return error;
  }
  note_awaited(*machine, event);
  machine->wait_on_host(event.seen, event.finish_us);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start_handle,
                                 cudaEvent_t end_handle) {
  const Event& start = event_of(start_handle);
  const Event& end = event_of(end_handle);
  if (start.device != end.device) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  *milliseconds = static_cast<float>((end.finish_us - start.finish_us) / 1e3);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace cudasim
