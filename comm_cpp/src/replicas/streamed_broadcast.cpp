#include "streamed_broadcast.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "../autograd/gradient_route.h"
#include "../below_autograd.h"
#include "../buckets.h"
#include "../ops.h"

namespace gpucomm {
namespace {

// NVLink sends this in under 0.2 ms, which is about what the events cost the host.
constexpr size_t kSmallestStreamedBytes = size_t{64} << 20;

// Returns each bucket's buffers on the ranks after the first. The current streams may still be
// using that memory, so it is all taken before the side streams wait for them.
std::vector<Tensors> allocate(const std::vector<Bucket>& buckets, Devices devices) {
  std::vector<Tensors> buffers;
  for (const auto& bucket : buckets) {
    auto& own = buffers.emplace_back();
    for (const auto device : devices.slice(1)) {
      own.push_back(bucket.empty(device));
    }
  }
  return buffers;
}

// The first replica may write the model's memory while the side stream reads.
at::Tensor snapshot(const Bucket& bucket, at::TensorList tensors) {
  const auto selected = bucket.select(tensors);
  const auto flat = bucket.flatten(selected);
  const auto is_source = [&](const at::Tensor& tensor) { return tensor.is_alias_of(flat); };
  return std::ranges::any_of(selected, is_source) ? flat.clone() : flat;
}

}  // namespace

Arrivals::Arrivals(Devices devices) {
  for (const auto device : devices) {
    ranks_.emplace_back(device);
  }
}

void Arrivals::add(const Streams& streams) {
  for (size_t rank = 1; rank < ranks_.size(); ++rank) {
    ranks_[rank].events.push_back(record_event(streams[rank]));
  }
}

void Arrivals::await(size_t rank, size_t turn) {
  auto& [device, events, awaited] = ranks_.at(rank);
  const auto stream = current_stream(device);
  if (size_t& last = awaited[stream]; last < turn) {
    wait_for(events.at(turn - 1), stream);
    last = turn;
  }
}

bool suits_streaming(at::TensorList tensors, Devices devices) {
  if (devices.size() < 2 || !std::ranges::all_of(tensors, fits_in_bucket)) {
    return false;
  }
  size_t bytes = 0;
  size_t largest = 0;
  for (const auto& tensor : tensors) {
    bytes += tensor.nbytes();
    largest = std::max(largest, tensor.nbytes());
  }
  // A model that is mostly one tensor has little to run meanwhile, and would pay for its snapshot.
  if (bytes < kSmallestStreamedBytes || 2 * largest > bytes) {
    return false;
  }
  const auto streams = current_streams(devices);
  return streams.size() == devices.size() && std::ranges::none_of(streams, is_capturing);
}

StreamedBroadcast broadcast_streamed(at::TensorList tensors, Devices devices, int64_t buffer_size,
                                     const std::unordered_set<size_t>& urgent) {
  StreamedBroadcast result{std::vector(devices.size(), Tensors(tensors.size())),
                           std::vector<size_t>(tensors.size()), Arrivals(devices)};
  auto buckets = plan_buckets(tensors, buffer_size);
  const auto later = std::ranges::stable_partition(buckets, [&](const Bucket& bucket) {
    return std::ranges::any_of(bucket.slots,
                               [&](const Slot& slot) { return urgent.contains(slot.index); });
  });
  const size_t urgent_turns = later.begin() - buckets.begin();
  {
    const BelowAutograd below;
    const auto buffers = allocate(buckets, devices);
    const auto streams = current_streams(devices);
    const auto side = side_streams(devices, SideJob::kBroadcast);
    for (size_t rank = 1; rank < devices.size(); ++rank) {
      order_after(streams[rank], side[rank]);
    }
    for (size_t i = 0; i < buckets.size(); ++i) {
      const auto source = snapshot(buckets[i], tensors);
      order_after(streams[0], side[0]);
      {
        const c10::MultiStreamGuard guard(side);
        ops::broadcast_(source, buffers[i]);
      }
      result.arrivals.add(side);
      for (const auto& slot : buckets[i].slots) {
        result.turns[slot.index] = i < urgent_turns ? 0 : i + 1;
        result.copies[0][slot.index] = tensors[slot.index];
        for (size_t rank = 1; rank < devices.size(); ++rank) {
          result.copies[rank][slot.index] = slot.view_in(buffers[i][rank - 1]);
        }
      }
    }
  }
  for (size_t rank = 1; rank < devices.size(); ++rank) {
    result.arrivals.await(rank, urgent_turns);
  }
  for (auto& bucket : buckets) {
    if (bucket.requires_grad && !c10::InferenceMode::is_enabled()) {
      autograd::route_gradients(std::move(bucket), tensors, result.copies);
    }
  }
  return result;
}

}  // namespace gpucomm
