// The process's NCCL communicators: one for each GPU of each set of GPUs that has been used.
#pragma once

#include <gpucomm/primitives.h>

#include <functional>

#include "library.h"

namespace gpucomm::nccl {

// Distinct GPUs in order of index, so that any order of the same ranks shares a communicator.
class GpuSet {
 public:
  explicit GpuSet(Devices gpus);

  size_t size() const { return indices_.size(); }
  const std::vector<int>& indices() const { return indices_; }
  int rank_of(at::Device gpu) const;
  at::Device device(size_t rank) const {
    return {at::kCUDA, static_cast<c10::DeviceIndex>(indices_[rank])};
  }

 private:
  std::vector<int> indices_;
};

std::ostream& operator<<(std::ostream& text, const GpuSet& gpus);

// Why NCCL cannot be used in this process, or null if it can.
const char* obstacle();

bool is_connected(const GpuSet& gpus);

// These abort whatever the communicators still have queued.
void disconnect(const GpuSet& gpus);
void disconnect_all();

// The calls of one launch.
class Group {
 public:
  Group(const GpuSet& gpus, const std::vector<Communicator>& communicators)
      : gpus_(gpus), communicators_(communicators) {}

  // Calls an NCCL function for `gpu`, adding its communicator and current stream to `arguments`.
  template <typename Function, typename... Arguments>
  void add(at::Device gpu, Function Library::* function, Arguments... arguments) {
    note((library()->*function)(arguments..., communicators_[gpus_.rank_of(gpu)], stream_of(gpu)));
  }

  void note(Result result) { result_ = result_ != 0 ? result_ : result; }
  Result result() const { return result_; }

 private:
  static StreamHandle stream_of(at::Device gpu);

  const GpuSet& gpus_;
  const std::vector<Communicator>& communicators_;
  Result result_ = 0;
};

// Launches what `fill` adds, on all the GPUs at once, and connects them first if need be.
// `fill` must not allocate or free GPU memory: either can wait for a half-launched collective.
void launch(const GpuSet& gpus, const std::function<void(Group&)>& fill);

}  // namespace gpucomm::nccl
