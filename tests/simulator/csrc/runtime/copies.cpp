// Copying and filling memory.
#include <cstring>

#include "machine/kernel.h"
#include "runtime/capture_rules.h"

namespace cudasim {
namespace {

// The driver stages a pageable upload. Above this size, it holds the host until it is done.
constexpr size_t kMaxUnblockedUploadBytes = 65536;

// One side of a two-dimensional copy.
struct Rows {
  const void* address;
  size_t pitch;
  size_t width;
  size_t count;

  Span row(size_t index) const {
    return {static_cast<const char*>(address) + index * pitch, width};
  }
  Span extent() const { return {address, count ? (count - 1) * pitch + width : 0}; }
};

bool is_pageable(Machine& machine, const Rows& rows) { return !machine.memory.find(rows.address); }

void move_bytes(Machine& machine, Span source, Span target) {
  const int from = machine.memory.device_of(source.address);
  const int to = machine.memory.device_of(target.address);
  if (machine.suffers(Fault::kPeerZeros, from, to)) {
    std::memset(target.begin(), 0, target.bytes);
  } else {
    std::memmove(target.begin(), source.begin(), target.bytes);
  }
}

void take_over_loans(Machine& machine, const Stream& stream, const Rows& source,
                     const Rows& target) {
  machine.loans.take_over(stream, source.extent(), Use::kRead);
  machine.loans.take_over(stream, target.extent(), Use::kWrite);
}

void schedule_copy(Machine& machine, Stream& stream, const Rows& source, const Rows& target) {
  const bool from_pageable = is_pageable(machine, source);
  const bool to_pageable = is_pageable(machine, target);
  const Transfer transfer{.from = machine.memory.device_of(source.address),
                          .to = machine.memory.device_of(target.address),
                          .bytes = source.width * source.count,
                          .is_pageable = from_pageable || to_pageable};
  stream.free_at_us = machine.transfer(transfer, stream.free_at_us);
  if (machine.suffers(Fault::kPeerStall, transfer.from, transfer.to)) {
    machine.faults.stall(stream);
  }
  if (to_pageable) {
    machine.wait_on_host(stream.seen, stream.free_at_us);
  }
  if (from_pageable && transfer.bytes > kMaxUnblockedUploadBytes) {
    machine.host_us = stream.free_at_us;
  }
}

void run_copy(Machine& machine, Stream& stream, const Rows& source, const Rows& target) {
  machine.count_launch(machine.activity.copies);
  machine.begin_operation(stream);
  take_over_loans(machine, stream, source, target);
  for (size_t i = 0; i < source.count; ++i) {
    move_bytes(machine, source.row(i), target.row(i));
    machine.races.touch(stream, source.row(i), Use::kRead, "memcpy");
    machine.races.touch(stream, target.row(i), Use::kWrite, "memcpy");
    machine.loans.lend(stream, source.row(i), Use::kRead);
    machine.loans.lend(stream, target.row(i), Use::kWrite);
  }
  schedule_copy(machine, stream, source, target);
}

cudaError_t enqueue_copy(void* stream_handle, const Rows& source, const Rows& target) {
  LockedMachine machine;
  Stream& stream = machine->resolve(stream_handle);
  if (!stream.capture) {
    run_copy(*machine, stream, source, target);
    return cudaSuccess;
  }
  if (is_pageable(*machine, source) || is_pageable(*machine, target)) {
    return spoil(*stream.capture);
  }
  take_over_loans(*machine, stream, source, target);
  for (size_t i = 0; i < source.count; ++i) {
    stream.capture->save(target.row(i));
    move_bytes(*machine, source.row(i), target.row(i));
  }
  stream.capture_work([=](Stream& replays_on) { enqueue_copy(&replays_on, source, target); });
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t stream) {
  return enqueue_copy(stream, {from, from_pitch, width, height}, {to, to_pitch, width, height});
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                                size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  const Kernel kernel{.name = "memset", .writes = {{to, bytes}}};
  const auto fill = [=] { std::memset(to, value, bytes); };
  prepare_writes(stream, kernel.writes);
  fill();
  note_kernel(stream, kernel, fill);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace cudasim
