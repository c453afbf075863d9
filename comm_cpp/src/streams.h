// GPU streams and events, through PyTorch's device-generic layer so that no CUDA header is needed.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <gpucomm/primitives.h>

namespace gpucomm {

using Streams = std::vector<c10::Stream>;

int gpu_count();
at::Device current_gpu();

c10::Stream current_stream(at::Device gpu);

// The current stream of each distinct GPU among `devices`.
Streams current_streams(Devices devices);

// Each job has its own stream, so that an upload never queues behind a reduction.
enum class SideJob { kUpload, kBroadcast, kReduce };
c10::Stream side_stream(at::Device gpu, SideJob job);
// One for each distinct GPU among `devices`.
Streams side_streams(Devices devices, SideJob job);

bool is_capturing(c10::Stream stream);

c10::Event record_event(c10::Stream stream);
void wait_for(const c10::Event& event, c10::Stream waiter);

// Orders what is queued later on each of `waiters` after what `stream` holds now.
void order_after(c10::Stream stream, at::ArrayRef<c10::Stream> waiters);

// Keeps the allocator from reusing a GPU tensor's memory while its device's current stream may
// still use it. Costs nothing more when that is the stream the tensor was allocated on.
void hold_for_current_stream(const at::Tensor& tensor);

}  // namespace gpucomm
