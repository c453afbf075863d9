#include <algorithm>

#include "../checks.h"
#include "../streams.h"
#include "nccl/clique.h"
#include "transport.h"

namespace gpucomm::transports {
namespace {

// From this size on, the events around a peer copy take less time than the copy before it. It then
// beats a send, since it starts sooner and needs none of the GPU's cores.
constexpr size_t kLongCopyBytes = size_t{2} << 20;

// Up to this many GPUs, even short copies finish before a launch on each of them would.
constexpr size_t kFewGpus = 4;

thread_local bool passing_device_set = false;

const Transport& among(at::TensorList ranks, Pattern pattern) {
  return choose_route(pattern, devices_of(ranks), ranks[0].device()).transport;
}

}  // namespace

PassingDeviceSet::PassingDeviceSet(bool is_passing)
    : was_passing_(std::exchange(passing_device_set, passing_device_set || is_passing)) {}

PassingDeviceSet::~PassingDeviceSet() { passing_device_set = was_passing_; }

bool PassingDeviceSet::is_active() { return passing_device_set; }

Route choose_route(Pattern pattern, Devices ranks, at::Device root, size_t bytes) {
  if (root.is_cpu() || std::ranges::any_of(ranks, &at::Device::is_cpu)) {
    return {host_transport(), "the CPU takes part"};
  }
  const bool root_is_rank = std::ranges::find(ranks, root) != ranks.end();
  c10::SmallVector<at::Device, 16> devices(ranks.begin(), ranks.end());
  if (!root_is_rank) {
    devices.push_back(root);
  }
  const auto gpus = nccl::GpuSet(devices);
  if (gpus.size() == 1) {
    return {peer_transport(), "only one GPU takes part"};
  }
  if (gpus.size() < devices.size()) {
    return {peer_transport(), "a GPU holds several ranks"};
  }
  if (pattern == Pattern::kSum && !root_is_rank) {
    return {peer_transport(), "the destination holds no input"};
  }
  if (pattern == Pattern::kMove && (gpus.size() <= kFewGpus || bytes >= kLongCopyBytes)) {
    return {peer_transport(), "few copies, or long ones, are quicker than a launch on every GPU"};
  }
  if (std::ranges::any_of(devices,
                          [](at::Device gpu) { return is_capturing(current_stream(gpu)); })) {
    return {peer_transport(), "a CUDA graph is being captured"};
  }
  if (const char* obstacle = nccl::obstacle()) {
    return {peer_transport(), obstacle};
  }
  const bool is_one_copy_each =
      pattern == Pattern::kMove || (pattern == Pattern::kBroadcast && gpus.size() == 2);
  if ((is_one_copy_each || PassingDeviceSet::is_active()) && !nccl::is_connected(gpus)) {
    return {peer_transport(),
            "these GPUs have no NCCL communicator, and the call is not worth one"};
  }
  return {nccl_transport(), "the ranks are distinct GPUs"};
}

void move(Transfers transfers) {
  std::vector<at::Device> devices;
  devices.reserve(transfers.size() + 1);
  size_t largest = 0;
  for (const auto& [source, target] : transfers) {
    largest = std::max(largest, source.nbytes());
    for (const auto device : {source.device(), target.device()}) {
      if (std::ranges::find(devices, device) == devices.end()) {
        devices.push_back(device);
      }
    }
  }
  if (!devices.empty()) {
    choose_route(Pattern::kMove, devices, devices[0], largest).transport.move(transfers, devices);
  }
}

void broadcast(const at::Tensor& source, at::TensorList targets) {
  if (!targets.empty()) {
    choose_route(Pattern::kBroadcast, devices_of(targets), source.device())
        .transport.broadcast(source, targets);
  }
}

void reduce(at::TensorList terms, const at::Tensor& total, Reduction op) {
  choose_route(Pattern::kSum, devices_of(terms), total.device()).transport.reduce(terms, total, op);
}

void all_reduce(at::TensorList terms, at::TensorList totals, Reduction op) {
  among(terms, Pattern::kSum).all_reduce(terms, totals, op);
}

void all_gather(at::TensorList pieces, at::TensorList wholes) {
  among(pieces, Pattern::kExchange).all_gather(pieces, wholes);
}

void reduce_scatter(at::TensorList terms, at::TensorList totals, Reduction op) {
  among(terms, Pattern::kSum).reduce_scatter(terms, totals, op);
}

void all_to_all(at::TensorList sources, at::TensorList targets, const SplitSizes& counts) {
  among(sources, Pattern::kExchange).all_to_all(sources, targets, counts);
}

}  // namespace gpucomm::transports
