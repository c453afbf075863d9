// The transport for calls in which the CPU takes part. Data crosses between the CPU and the GPUs
// once; whatever is left to do among GPUs takes a route of its own.
#include <ATen/OpMathType.h>

#include <algorithm>

#include "../../layout.h"
#include "../copy.h"
#include "reduce.h"
#include "staging.h"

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

// The mean of partial means would be wrong, and a sum of 16-bit floats may overflow.
void mean_from_sum(at::TensorList terms, const at::Tensor& total) {
  const auto wide = at::toOpMathType(total.scalar_type());
  Tensors widened;
  for (const auto& term : terms) {
    widened.push_back(term.to(wide));
  }
  Landings landings;
  const auto sum = landings.add(total, total.strides(), wide);
  transports::reduce(widened, sum, Reduction::kSum);
  sum.div_(std::ssize(terms));
  landings.finish();
}

class HostTransport final : public Transport {
 public:
  const char* name() const override { return "host"; }

  void move(Transfers transfers, Devices /*ranks*/) const override {
    std::vector<Transfer> crossing;
    crossing.reserve(transfers.size());
    std::vector<Transfer> among_gpus;
    for (const auto& transfer : transfers) {
      if (transfer.source.is_cpu() != transfer.target.is_cpu()) {
        crossing.push_back(transfer);
      } else if (transfer.source.is_cuda()) {
        among_gpus.push_back(transfer);
      } else {
        copy_on_one_stream(transfer);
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
      host::copy(source, sides.same);
    }
    if (source.is_cpu() && source.nbytes() <= host::kSmallBytes) {
      std::vector<Transfer> uploads;
      for (const auto& target : sides.across) {
        uploads.push_back({source, target});
      }
      host::stage(uploads);
    } else if (!sides.across.empty()) {
      host::stage(Transfer{source, sides.across[0]});
      const PassingDeviceSet passing(true);  // the upload takes longer than any way to spread it
      transports::broadcast(sides.across[0], at::TensorList(sides.across).slice(1));
    }
  }

  void reduce(at::TensorList terms, const at::Tensor& total, Reduction op) const override {
    Sides sides(terms, total);
    if (sides.across.empty()) {
      return host::reduce(terms, total, op);
    }
    if (op == Reduction::kMean) {
      return mean_from_sum(terms, total);
    }
    auto partial = sides.across[0];
    if (sides.across.size() > 1) {
      partial = empty_like_on(partial, partial.device());
      transports::reduce(sides.across, partial, op);
    }
    if (sides.same.empty()) {
      return host::stage(Transfer{partial, total});
    }
    host::stage(Transfer{partial, sides.same.emplace_back(empty_like_on(total, total.device()))});
    transports::reduce(sides.same, total, op);
  }

  void all_reduce(at::TensorList terms, at::TensorList totals, Reduction op) const override {
    if (std::ranges::all_of(terms, &at::Tensor::is_cpu)) {
      return host::reduce(terms, totals, op);
    }
    reduce(terms, totals[0], op);
    transports::broadcast(totals[0], totals.slice(1));
  }

  void all_gather(at::TensorList pieces, at::TensorList wholes) const override {
    auto parts = split_each(wholes, pieces);
    for (size_t rank = 0; rank < pieces.size(); ++rank) {
      if (pieces[rank].numel() > 0) {
        std::erase_if(parts[rank],
                      [&](const at::Tensor& part) { return is_same_view(part, pieces[rank]); });
        transports::broadcast(pieces[rank], parts[rank]);
      }
    }
  }

  void reduce_scatter(at::TensorList terms, at::TensorList totals, Reduction op) const override {
    const auto parts = split_each(terms, totals);
    for (size_t rank = 0; rank < totals.size(); ++rank) {
      if (totals[rank].numel() > 0) {
        transports::reduce(parts[rank], totals[rank], op);
      }
    }
  }
};

}  // namespace

const Transport& host_transport() {
  static const auto& transport = *new HostTransport;
  return transport;
}

}  // namespace gpucomm::transports
