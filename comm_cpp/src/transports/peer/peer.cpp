// The transport for GPUs that NCCL does not suit. PyTorch's `copy_` between two GPUs orders itself
// with both current streams, and is staged by the driver where there is no peer access.
#include <ATen/OpMathType.h>
#include <ATen/ops/add.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/mul.h>

#include <algorithm>
#include <bit>

#include "../../layout.h"
#include "../copy.h"

namespace gpucomm::transports {
namespace {

at::Tensor combine_into(at::Tensor result, const at::Tensor& a, const at::Tensor& b, Reduction op) {
  switch (op) {
    case Reduction::kProd:
      return at::mul_out(result, a, b);
    case Reduction::kMin:
      return at::minimum_out(result, a, b);
    case Reduction::kMax:
      return at::maximum_out(result, a, b);
    default:
      return at::add_out(result, a, b);
  }
}

class PeerTransport final : public Transport {
 public:
  const char* name() const override { return "peer"; }

  void move(Transfers transfers, Devices /*ranks*/) const override {
    for (const auto& transfer : transfers) {
      if (transfer.source.device() == transfer.target.device()) {
        copy_on_one_stream(transfer);
      } else {
        transfer.target.copy_(transfer.source);
      }
    }
  }

  // Every copy becomes a source, so the number of GPUs that have the data doubles each round.
  void broadcast(const at::Tensor& source, at::TensorList targets) const override {
    Tensors holders{source};  // one for each GPU
    for (const auto& target : targets) {
      const auto local = std::ranges::find(holders, target.device(), &at::Tensor::device);
      if (local != holders.end()) {
        copy_on_one_stream({*local, target});
      } else {
        holders.push_back(target.copy_(holders[holders.size() - std::bit_floor(holders.size())]));
      }
    }
  }

  void reduce(at::TensorList terms, const at::Tensor& total, Reduction op) const override {
    if (op != Reduction::kMean) {
      return accumulate(terms, total, op);
    }
    // A sum of 16-bit floats may overflow where their mean does not.
    Landings landings;
    const auto sum = landings.add(total, total.strides(), at::toOpMathType(total.scalar_type()));
    accumulate(terms, sum, Reduction::kSum);
    sum.div_(std::ssize(terms));
    landings.finish();
  }

 private:
  // `total` may have a wider type than the terms.
  static void accumulate(at::TensorList terms, const at::Tensor& total, Reduction op) {
    // The first step overwrites `total`, so any term that is `total` must be read by then.
    const auto is_total = [&](const at::Tensor& term) { return is_same_view(term, total); };
    auto ordered = terms.vec();
    const auto others = std::ranges::stable_partition(ordered, is_total);
    if (others.begin() - ordered.begin() > 2) {
      std::fill(ordered.begin(), others.begin(), total.clone());
    }
    at::Tensor inbox;
    const auto fetch = [&](const at::Tensor& term) {
      if (term.device() == total.device()) {
        return term;
      }
      if (!inbox.defined()) {
        inbox = empty_like_on(term, total.device());
      }
      return inbox.copy_(term);
    };
    auto sum = ordered[0];
    if (!is_total(sum) &&
        (sum.device() != total.device() || sum.dtype() != total.dtype() || ordered.size() == 1)) {
      sum = total.copy_(sum);
    }
    for (const auto& term : at::TensorList(ordered).slice(1)) {
      sum = combine_into(total, sum, fetch(term), op);
    }
  }
};

}  // namespace

const Transport& peer_transport() {
  static const auto& transport = *new PeerTransport;
  return transport;
}

}  // namespace gpucomm::transports
