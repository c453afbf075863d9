// The transport for GPUs whose direct copies cannot be trusted. Data goes down to pinned memory and
// up again. Events order the two halves, so the host never waits.
#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "../../layout.h"
#include "../../streams.h"
#include "../copy.h"
#include "../health/health.h"
#include "../transport.h"

namespace gpucomm::transports {
namespace {

// The pinned memory that one GPU's data passes through. While one slot is being emptied the next
// is being filled, so both links work at once.
class Ring {
 public:
  static constexpr int64_t kSlots = 4;
  static constexpr int64_t kSlotBytes = int64_t{2} << 20;

  // Never destroyed: CUDA may have shut down by the time static destructors run.
  static Ring& of(at::Device source) {
    static std::mutex mutex;
    static auto& rings = *new std::map<c10::DeviceIndex, Ring>;
    const std::lock_guard lock(mutex);
    return rings.try_emplace(source.index()).first->second;
  }

  // All are flat bytes.
  void send(const at::Tensor& source, at::TensorList targets) {
    const std::lock_guard lock(mutex_);
    if (!memory_.defined()) {
      const c10::InferenceMode ordinary(false);  // it outlives this call
      const c10::DeviceGuard guard(source.device());
      memory_ = at::empty({kSlots, kSlotBytes}, at::TensorOptions(at::kByte).pinned_memory(true));
    }
    const auto sender = current_stream(source.device());
    for (int64_t start = 0; start < source.numel(); start += kSlotBytes) {
      const int64_t bytes = std::min(kSlotBytes, source.numel() - start);
      next_ = (next_ + 1) % kSlots;
      const auto slot = alias(memory_, {bytes}, {1}, next_ * kSlotBytes);
      auto& emptied = emptied_[next_];
      for (const auto& event : emptied) {
        wait_for(event, sender);
      }
      copy_on_one_stream({alias(source, {bytes}, {1}, start), slot});
      emptied.clear();
      for (const auto& target : targets) {
        const auto receiver = current_stream(target.device());
        order_after(sender, receiver);
        copy_on_one_stream({slot, alias(target, {bytes}, {1}, start)});
        emptied.push_back(record_event(receiver));
      }
    }
  }

 private:
  std::mutex mutex_;
  at::Tensor memory_;
  std::array<std::vector<c10::Event>, kSlots> emptied_;
  int64_t next_ = 0;
};

// All are dense, and laid out alike.
void relay(const at::Tensor& source, at::TensorList targets) {
  Tensors bytes;
  for (const auto& target : targets) {
    bytes.push_back(as_flat(target, at::kByte));
  }
  Ring::of(source.device()).send(as_flat(source, at::kByte), bytes);
}

class RelayTransport final : public Transport {
 public:
  const char* name() const override { return "relay"; }

  void move(Transfers transfers, Devices /*ranks*/) const override {
    for (const auto& [source, target] : transfers) {
      if (health::is_direct(source.device(), target.device())) {
        target.copy_(source);
        continue;
      }
      Landings landings;
      const auto dense = made_dense({source, target}, landings);
      relay(dense.source, dense.target);
      landings.finish();
    }
  }

  // The source is downloaded once, for all that cannot be reached directly.
  void broadcast(const at::Tensor& source, at::TensorList targets) const override {
    Tensors relayed;
    for (const auto& target : targets) {
      if (health::is_direct(source.device(), target.device())) {
        target.copy_(source);
      } else {
        relayed.push_back(target);
      }
    }
    if (!relayed.empty()) {
      relay(source, relayed);
    }
  }

  // In pieces, since the default holds every term on the destination at once.
  void reduce(at::TensorList terms, const at::Tensor& total, Reduction op) const override {
    const int64_t piece = Ring::kSlots * Ring::kSlotBytes / total.element_size();
    for (int64_t start = 0; start < total.numel(); start += piece) {
      const auto piece_of = [&](const at::Tensor& whole) {
        return alias(whole, {std::min(piece, total.numel() - start)}, {1}, start);
      };
      Tensors pieces;
      std::ranges::transform(terms, std::back_inserter(pieces), piece_of);
      Transport::reduce(pieces, piece_of(total), op);
    }
  }
};

}  // namespace

const Transport& relay_transport() {
  static const auto& transport = *new RelayTransport;
  return transport;
}

}  // namespace gpucomm::transports
