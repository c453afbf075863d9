#include "probes.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "../../streams.h"
#include "../transport.h"

namespace gpucomm::transports::health {
namespace {

constexpr int64_t kProbeElements = 16 << 10;

// Makes a stream with nothing queued current on each GPU. The streams are given back for the next
// probe, except by one that hangs.
class IdleStreams {
 public:
  explicit IdleStreams(Devices gpus) {
    const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
    cuda.setDevice(gpus[0]);  // a new thread starts on GPU 0, which may be none of ours
    spare_other_threads_captures();
    const std::lock_guard lock(mutex());
    for (const auto gpu : gpus) {
      const auto idle = pool().extract(gpu.index());
      streams_.push_back(idle ? idle.mapped()
                              : cuda.getStreamFromGlobalPool(gpu, /*isHighPriority=*/true));
      cuda.exchangeStream(streams_.back());
    }
  }
  IdleStreams(const IdleStreams&) = delete;
  IdleStreams& operator=(const IdleStreams&) = delete;

  ~IdleStreams() {
    const std::lock_guard lock(mutex());
    for (const auto stream : streams_) {
      pool().emplace(stream.device_index(), stream);
    }
  }

 private:
  // Another thread's capture cannot be seen from here, and by default a wait would spoil it.
  static void spare_other_threads_captures() {
    static const auto exchange_mode =
        reinterpret_cast<int (*)(int*)>(dlsym(RTLD_DEFAULT, "cudaThreadExchangeStreamCaptureMode"));
    if (int relaxed = 2; exchange_mode) {
      exchange_mode(&relaxed);
    }
  }

  static std::mutex& mutex() {
    static std::mutex mutex;
    return mutex;
  }

  static std::multimap<c10::DeviceIndex, c10::Stream>& pool() {
    static auto& streams = *new std::multimap<c10::DeviceIndex, c10::Stream>;
    return streams;
  }

  Streams streams_;
};

// No element is zero or like its neighbours, and each `key` gives others.
at::Tensor known_data(int key) {
  return at::arange(1, kProbeElements + 1, at::kInt).mul_(3).add_(key * 257);
}

at::Tensor pinned_buffer() {
  return at::empty({kProbeElements}, at::TensorOptions(at::kInt).pinned_memory(true));
}

// Neither of these makes a blocking copy, which PyTorch's sync debug mode would object to.

at::Tensor put_on(at::Device gpu, const at::Tensor& data) {
  return pinned_buffer().copy_(data).to(gpu, at::kInt, /*non_blocking=*/true);
}

bool holds(const at::Tensor& on_gpu, const at::Tensor& data) {
  const auto arrived = pinned_buffer().copy_(on_gpu, /*non_blocking=*/true);
  record_event(current_stream(on_gpu.device())).synchronize();
  return arrived.equal(data);
}

template <typename... Parts>
Verdict verdict_of(State state, const Parts&... parts) {
  static std::mutex mutex;
  static auto& reasons = *new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return {state, reasons.insert(c10::str(parts...)).first->c_str()};
}

// The first line of the error, if `send` raises one. Running out of memory is not the route's
// fault.
template <typename Send>
std::optional<std::string> failure_of(Send send) {
  try {
    send();
    return std::nullopt;
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    constexpr std::string_view kPrefix = "gpucomm: ";
    const auto line = error.msg().substr(0, error.msg().find('\n'));
    return line.substr(line.starts_with(kPrefix) ? kPrefix.size() : 0);
  }
}

}  // namespace

Verdict probe_copies(at::Device source, at::Device target) {
  const IdleStreams streams({source, target});
  const auto data = known_data(source.index());
  const auto sent = put_on(source, data);
  const auto received = put_on(target, data.neg());
  const auto failure = failure_of([&] {
    // Dense data goes by a copy engine, and strided data by a kernel's own stores.
    constexpr int64_t kHalf = kProbeElements / 2;
    received.slice(0, 0, kHalf).copy_(sent.slice(0, 0, kHalf));
    for (const int64_t side : {0, 1}) {
      const auto alternate_blocks = [&](const at::Tensor& whole) {
        return whole.slice(0, kHalf).view({8, 2, -1}).select(1, side);
      };
      alternate_blocks(received).copy_(alternate_blocks(sent));
    }
  });
  const auto copy = c10::str("a test copy from GPU ", +source.index(), " to GPU ", +target.index());
  if (failure) {
    return verdict_of(State::kFailed, copy, " failed (", *failure, ")");
  }
  return holds(received, data) ? kSoundPair
                               : verdict_of(State::kWrong, copy, " delivered wrong data");
}

Verdict probe_nccl(const nccl::GpuSet& gpus) {
  std::vector<at::Device> devices;
  for (size_t rank = 0; rank < gpus.size(); ++rank) {
    devices.push_back(gpus.device(rank));
  }
  const IdleStreams streams(devices);
  Tensors terms;
  Tensors totals;
  auto expected = known_data(0).zero_();
  for (const auto gpu : devices) {
    const auto data = known_data(gpu.index());
    expected.add_(data);
    terms.push_back(put_on(gpu, data));
    totals.push_back(put_on(gpu, data.neg()));
  }
  if (const auto failure =
          failure_of([&] { nccl_transport().all_reduce(terms, totals, Reduction::kSum); })) {
    return verdict_of(State::kFailed, *failure);
  }
  // Counting waits for every rank, as disconnecting must.
  const auto right = std::ranges::count_if(totals, [&](auto& sum) { return holds(sum, expected); });
  if (right == std::ssize(totals)) {
    return {State::kSound, "a test sum came out right"};
  }
  nccl::disconnect(gpus);
  return verdict_of(State::kWrong, "a test sum by NCCL on GPUs ", gpus, " came out wrong");
}

}  // namespace gpucomm::transports::health
