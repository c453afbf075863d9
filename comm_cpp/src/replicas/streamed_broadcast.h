// Sending a large model on side streams, so that its first layers run while the rest arrive.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "../streams.h"

namespace gpucomm {

// A bucket's turn is its place in the order of sending, from 1.
class Arrivals {
 public:
  explicit Arrivals(Devices devices);
  Arrivals(Arrivals&&) = default;

  // Notes that the next bucket has been queued on `streams`, which has one for each rank.
  void add(const Streams& streams);

  // Orders the rank's current stream after all buckets up to `turn`. Not for concurrent use.
  void await(size_t rank, size_t turn);

 private:
  struct Rank {
    explicit Rank(at::Device device) : device(device) {}
    Rank(Rank&&) = default;

    at::Device device;
    std::vector<c10::Event> events;
    std::unordered_map<c10::Stream, size_t> awaited;
  };
  std::vector<Rank> ranks_;
};

struct StreamedBroadcast {
  std::vector<Tensors> copies;
  // The turn that must be awaited before each tensor is used. 0 if it is ready already.
  std::vector<size_t> turns;
  Arrivals arrivals;
};

// Whether these are plain tensors, large enough to repay the events, for distinct GPUs.
bool suits_streaming(at::TensorList tensors, Devices devices);

// As `broadcast_in_buckets` for replicas, from `devices[0]`. The tensors at the indices `urgent`
// are ready on the current streams.
StreamedBroadcast broadcast_streamed(at::TensorList tensors, Devices devices, int64_t buffer_size,
                                     const std::unordered_set<size_t>& urgent);

}  // namespace gpucomm
