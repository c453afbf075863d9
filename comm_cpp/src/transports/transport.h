// The ways in which bytes get from one device to another, and the choice between them.
#pragma once

#include <gpucomm/collectives.h>

namespace gpucomm::transports {

// Two tensors of one shape and dtype, with any strides.
struct Transfer {
  at::Tensor source;
  at::Tensor target;
};
using Transfers = at::ArrayRef<Transfer>;

// Works on the current streams, and keeps the stream contract of primitives.h. No tensor is a
// conjugate view, and none is empty but for some ranks' pieces in the last three calls. Outside
// `move`, all are dense, with their elements in one order. Reductions are of real types that NCCL
// has, or are products of complex ones. A result may be the very memory of the input that it
// replaces.
//
// A transport needs only `move` and `broadcast`; transport.cpp builds the rest from those.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual const char* name() const = 0;
  // `ranks` are the devices that the route was chosen for. Some may have nothing to do.
  virtual void move(Transfers transfers, Devices ranks) const = 0;
  virtual void broadcast(const at::Tensor& source, at::TensorList targets) const = 0;
  virtual void reduce(at::TensorList terms, const at::Tensor& total, Reduction op) const;

  // In these, entry i of both lists is on the device of rank i.
  virtual void all_reduce(at::TensorList terms, at::TensorList totals, Reduction op) const;
  virtual void all_gather(at::TensorList pieces, at::TensorList wholes) const;
  virtual void reduce_scatter(at::TensorList terms, at::TensorList totals, Reduction op) const;
  // `counts[i][j]` elements go from rank i to rank j. No target overlaps a source.
  void all_to_all(at::TensorList sources, at::TensorList targets, const SplitSizes& counts) const;
};

const Transport& nccl_transport();
const Transport& peer_transport();
const Transport& host_transport();
const Transport& relay_transport();

enum class Pattern {
  kMove,       // `ranks` send to `root`, or receive from it
  kBroadcast,  // `ranks` receive from `root`
  kSum,        // `ranks` supply the terms of a reduction
  kExchange,   // `ranks` all send to each other
};

struct Route {
  const Transport& transport;
  const char* reason;
};

// For `kMove`, `bytes` is the size of the largest copy. The first choice for a set of GPUs checks
// their routes, and waits for that; see health/health.h.
Route choose_route(Pattern pattern, Devices ranks, at::Device root, size_t bytes = 0);

// The names of the transports that any thread has taken since this was last called.
std::vector<std::string> take_transports_used();

// Each of these chooses a route, and takes it.
void move(Transfers transfers);
void broadcast(const at::Tensor& source, at::TensorList targets);
void reduce(at::TensorList terms, const at::Tensor& total, Reduction op);
void all_reduce(at::TensorList terms, at::TensorList totals, Reduction op);
void all_gather(at::TensorList pieces, at::TensorList wholes);
void reduce_scatter(at::TensorList terms, at::TensorList totals, Reduction op);
void all_to_all(at::TensorList sources, at::TensorList targets, const SplitSizes& counts);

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
