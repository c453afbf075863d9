// The ways in which bytes get from one device to another, and the choice between them.
#pragma once

#include <gpucomm/primitives.h>

namespace gpucomm::transports {

// Two tensors of one shape and dtype, with any strides.
struct Transfer {
  at::Tensor source;
  at::Tensor target;
};
using Transfers = at::ArrayRef<Transfer>;

// Works on the current streams, and keeps the stream contract of primitives.h. No tensor is empty
// or a conjugate view. Outside `move`, all are flat, contiguous and alike, and sums are of real
// types that NCCL has, or of bool.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual const char* name() const = 0;
  virtual void move(Transfers transfers) const = 0;
  virtual void broadcast(const at::Tensor& source, at::TensorList targets) const = 0;
  // `total` may be one of the terms.
  virtual void reduce_add(at::TensorList terms, const at::Tensor& total) const = 0;
  // `totals[i]` is on the device of `terms[i]`. By default, a reduction and then a broadcast.
  virtual void all_reduce(at::TensorList terms, at::TensorList totals) const;
};

const Transport& nccl_transport();
const Transport& peer_transport();
const Transport& host_transport();

enum class Pattern { kMove, kBroadcast, kSum };

struct Route {
  const Transport& transport;
  const char* reason;
};

// `ranks` receive a broadcast from `root`, supply the terms of a sum to it, or exchange with it.
Route choose_route(Pattern pattern, Devices ranks, at::Device root);

// Each of these chooses a route, and takes it.
void move(Transfers transfers);
void broadcast(const at::Tensor& source, at::TensorList targets);
void reduce_add(at::TensorList terms, const at::Tensor& total);
void all_reduce(at::TensorList terms, at::TensorList totals);

// Says that this thread's calls are on a set of devices that will rarely come again, such as those
// of a short batch. Such a set gets no NCCL communicator, which costs seconds and hundreds of MiB.
class PassingDeviceSet {
 public:
  explicit PassingDeviceSet(bool is_passing);
  PassingDeviceSet(const PassingDeviceSet&) = delete;
  PassingDeviceSet& operator=(const PassingDeviceSet&) = delete;
  ~PassingDeviceSet();

  static bool is_active();

 private:
  const bool was_passing_;
};

}  // namespace gpucomm::transports
