// The transport for calls in which the CPU takes part. Data crosses between the CPU and the GPUs
// once; whatever is left to do among GPUs takes a route of its own.
#include "../../layout.h"
#include "../transport.h"
#include "staging.h"
#include "sum.h"

namespace gpucomm::transports {
namespace {

// Tensors on the same side as `reference` (the CPU, or the GPUs), and those across from it.
struct Sides {
  Sides(at::TensorList tensors, const at::Tensor& reference) {
    for (const auto& tensor : tensors) {
      (tensor.is_cpu() == reference.is_cpu() ? same : across).push_back(tensor);
    }
  }

  Tensors same;
  Tensors across;
};

class HostTransport final : public Transport {
 public:
  const char* name() const override { return "host"; }

  void move(Transfers transfers) const override {
    std::vector<Transfer> crossing;
    std::vector<Transfer> among_gpus;
    for (const auto& transfer : transfers) {
      if (transfer.source.is_cpu() != transfer.target.is_cpu()) {
        crossing.push_back(transfer);
      } else if (transfer.source.is_cuda()) {
        among_gpus.push_back(transfer);
      } else {
        transfer.target.copy_(transfer.source);
      }
    }
    transports::move(among_gpus);
    host::stage(crossing);
  }

  void broadcast(const at::Tensor& source, at::TensorList targets) const override {
    const Sides sides(targets, source);
    if (source.is_cuda()) {
      transports::broadcast(source, sides.same);
    } else {
      for (const auto& target : sides.same) {
        target.copy_(source);
      }
    }
    if (!sides.across.empty()) {
      host::stage(Transfer{source, sides.across[0]});
      const PassingDeviceSet passing(true);  // the upload takes longer than any way to spread it
      transports::broadcast(sides.across[0], at::TensorList(sides.across).slice(1));
    }
  }

  void reduce_add(at::TensorList terms, const at::Tensor& total) const override {
    Sides sides(terms, total);
    if (sides.across.empty()) {
      return host::sum(terms, total);
    }
    auto partial = sides.across[0];
    if (sides.across.size() > 1) {
      partial = empty_like_on(partial, partial.device());
      transports::reduce_add(sides.across, partial);
    }
    if (sides.same.empty()) {
      return host::stage(Transfer{partial, total});
    }
    host::stage(Transfer{partial, sides.same.emplace_back(empty_like_on(total, total.device()))});
    transports::reduce_add(sides.same, total);
  }
};

}  // namespace

const Transport& host_transport() {
  static const auto& transport = *new HostTransport;
  return transport;
}

}  // namespace gpucomm::transports
