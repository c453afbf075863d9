#include <algorithm>
#include <atomic>
#include <span>

#include "../layout.h"
#include "../streams.h"
#include "health/health.h"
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

bool is_capturing_on(Devices devices) {
  return std::ranges::any_of(devices, [](at::Device device) {
    return device.is_cuda() && is_capturing(current_stream(device));
  });
}

// Why a call on several GPUs should not use NCCL even if that works, or null if it should.
const char* case_for_copies(Pattern pattern, Devices devices, const nccl::GpuSet& gpus,
                            bool root_is_rank, size_t bytes) {
  if (gpus.size() < devices.size()) {
    return "a GPU holds several ranks";
  }
  if (pattern == Pattern::kSum && !root_is_rank) {
    return "the destination holds no input";
  }
  if (pattern == Pattern::kMove && (gpus.size() <= kFewGpus || bytes >= kLongCopyBytes)) {
    return "few copies, or long ones, are quicker than a launch on every GPU";
  }
  if (is_capturing_on(devices)) {
    return "a CUDA graph is being captured";
  }
  const bool is_one_copy_each =
      pattern == Pattern::kMove || (pattern == Pattern::kBroadcast && gpus.size() == 2);
  if ((is_one_copy_each || PassingDeviceSet::is_active()) && !nccl::is_connected(gpus)) {
    return "these GPUs have no NCCL communicator, and the call is not worth one";
  }
  return nullptr;
}

struct Usage {
  const Transport& transport;
  std::atomic<bool> is_used = false;
};

std::span<Usage> usage() {
  static Usage all[] = {
      {host_transport()}, {nccl_transport()}, {peer_transport()}, {relay_transport()}};
  return all;
}

const Transport& take(const Route& route) {
  for (auto& [transport, is_used] : usage()) {
    if (&transport == &route.transport && !is_used.load(std::memory_order_relaxed)) {
      is_used = true;
    }
  }
  return route.transport;
}

const Transport& among(at::TensorList ranks, Pattern pattern) {
  return take(choose_route(pattern, devices_of(ranks), ranks[0].device()));
}

}  // namespace

PassingDeviceSet::PassingDeviceSet(bool is_passing)
    : was_passing_(std::exchange(passing_device_set, passing_device_set || is_passing)) {}

PassingDeviceSet::~PassingDeviceSet() { passing_device_set = was_passing_; }

bool PassingDeviceSet::is_active() { return passing_device_set; }

Route choose_route(Pattern pattern, Devices ranks, at::Device root, size_t bytes) {
  if (root.is_cpu() || std::ranges::any_of(ranks, &at::Device::is_cpu)) {
    // A replay would use CPU memory that the call is done with on return.
    TORCH_CHECK(!is_capturing_on(root) && !is_capturing_on(ranks),
                "gpucomm: a call between the CPU and a GPU cannot be captured in a CUDA graph. "
                "Make it before or after the capture");
    return {host_transport(), "the CPU takes part"};
  }
  const bool root_is_rank = std::ranges::find(ranks, root) != ranks.end();
  std::vector<at::Device> devices;
  devices.reserve(ranks.size() + 1);
  devices.assign(ranks.begin(), ranks.end());
  if (!root_is_rank) {
    devices.push_back(root);
  }
  const auto gpus = nccl::GpuSet(devices);
  if (gpus.size() == 1) {
    return {peer_transport(), "only one GPU takes part"};
  }
  const auto pairs = health::check_pairs(gpus);
  const char* reason = case_for_copies(pattern, devices, gpus, root_is_rank, bytes);
  // NCCL uses peer access too, and where that corrupts data it is apt to hang.
  if (!reason && pairs.state != health::State::kWrong) {
    const auto nccl = health::check_nccl(gpus);
    if (nccl.state == health::State::kSound) {
      return {nccl_transport(), "the ranks are distinct GPUs"};
    }
    reason = nccl.reason;
  }
  if (pairs.state == health::State::kSound) {
    return {peer_transport(), reason};
  }
  TORCH_CHECK(!is_capturing_on(devices), "gpucomm: a call on GPUs ", gpus,
              " cannot be captured in a CUDA graph. It goes through the host, because ",
              pairs.reason);
  return {relay_transport(), pairs.reason};
}

std::vector<std::string> take_transports_used() {
  std::vector<std::string> names;
  for (auto& [transport, is_used] : usage()) {
    if (is_used.exchange(false)) {
      names.emplace_back(transport.name());
    }
  }
  return names;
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
    take(choose_route(Pattern::kMove, devices, devices[0], largest)).move(transfers, devices);
  }
}

void broadcast(const at::Tensor& source, at::TensorList targets) {
  if (!targets.empty()) {
    take(choose_route(Pattern::kBroadcast, devices_of(targets), source.device()))
        .broadcast(source, targets);
  }
}

void reduce(at::TensorList terms, const at::Tensor& total, Reduction op) {
  take(choose_route(Pattern::kSum, devices_of(terms), total.device())).reduce(terms, total, op);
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
