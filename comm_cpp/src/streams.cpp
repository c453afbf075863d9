#include "streams.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace gpucomm {
namespace {

c10::impl::VirtualGuardImpl cuda() { return c10::impl::VirtualGuardImpl(at::kCUDA); }

}  // namespace

int gpu_count() {
  const auto& hooks = at::detail::getCUDAHooks();
  return hooks.hasCUDA() ? hooks.deviceCount() : 0;
}

at::Device current_gpu() { return cuda().getDevice(); }

c10::Stream current_stream(at::Device gpu) { return cuda().getStream(gpu); }

Streams current_streams(Devices devices) {
  Streams streams;
  for (const auto device : devices) {
    if (device.is_cuda() &&
        std::ranges::find(streams, device, &c10::Stream::device) == streams.end()) {
      streams.push_back(current_stream(device));
    }
  }
  return streams;
}

c10::Stream side_stream(at::Device gpu, SideJob job) {
  static std::mutex mutex;
  // Never destroyed: autograd's threads may outlive static destructors.
  static auto& streams = *new std::map<std::pair<c10::DeviceIndex, SideJob>, c10::Stream>;
  const std::lock_guard lock(mutex);
  const std::pair key(gpu.index(), job);
  if (!streams.contains(key)) {
    // High priority gets communication onto a busy GPU, from a pool that users rarely draw on.
    streams.emplace(key, cuda().getStreamFromGlobalPool(gpu, /*isHighPriority=*/true));
  }
  return streams.at(key);
}

Streams side_streams(Devices devices, SideJob job) {
  auto streams = current_streams(devices);
  for (auto& stream : streams) {
    stream = side_stream(stream.device(), job);
  }
  return streams;
}

bool is_capturing(c10::Stream stream) {
  // Stream::is_capturing is missing from torch 2.11.
  static const auto query =
      reinterpret_cast<int (*)(void*, int*)>(dlsym(RTLD_DEFAULT, "cudaStreamIsCapturing"));
  void* handle = stream.native_handle();  // null for the default stream, which cannot capture
  int status = 0;
  return handle && query && query(handle, &status) == 0 && status != 0;
}

// Events select the previous device again when they are done, which creates a context on it.
// Under these guards the previous device is the stream's own, so no other GPU is touched.

c10::Event record_event(c10::Stream stream) {
  const c10::DeviceGuard guard(stream.device());
  c10::Event event(at::kCUDA);
  event.record(stream);
  return event;
}

void wait_for(const c10::Event& event, c10::Stream waiter) {
  const c10::DeviceGuard guard(waiter.device());
  event.block(waiter);
}

void order_after(c10::Stream stream, at::ArrayRef<c10::Stream> waiters) {
  if (std::ranges::count(waiters, stream) == std::ssize(waiters)) {
    return;
  }
  // A wait is for what the event held at the time, so one event for each GPU serves all calls.
  static std::mutex mutex;
  static auto& events = *new std::map<c10::DeviceIndex, c10::Event>;
  const std::lock_guard lock(mutex);
  auto& event = events.try_emplace(stream.device_index(), at::kCUDA).first->second;
  {
    const c10::DeviceGuard guard(stream.device());
    event.record(stream);
  }
  for (const auto waiter : waiters) {
    if (waiter != stream) {
      wait_for(event, waiter);
    }
  }
}

void hold_for_current_stream(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) {
    return;
  }
  if (tensor.is_sparse()) {
    hold_for_current_stream(tensor._indices());
    hold_for_current_stream(tensor._values());
  } else {
    cuda().recordDataPtrOnStream(tensor.storage().data_ptr(), current_stream(tensor.device()));
  }
}

}  // namespace gpucomm
