// The transport between distinct GPUs: one launch serves all ranks, with no events.
#include <algorithm>

#include "../../layout.h"
#include "../copy.h"
#include "clique.h"

namespace gpucomm::transports {
namespace {

using nccl::GpuSet;
using nccl::Group;
using nccl::Library;
using nccl::Operation;
using nccl::Type;

// Data that is only moved goes as bytes, whatever its dtype.
constexpr Type kBytes = Type::kUint8;

Type type_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kByte:
      return Type::kUint8;
    case at::kChar:
      return Type::kInt8;
    case at::kInt:
      return Type::kInt32;
    case at::kLong:
      return Type::kInt64;
    case at::kHalf:
      return Type::kFloat16;
    case at::kBFloat16:
      return Type::kBfloat16;
    case at::kFloat:
      return Type::kFloat32;
    case at::kDouble:
      return Type::kFloat64;
    default:
      TORCH_INTERNAL_ASSERT(false, "NCCL cannot reduce ", tensor.scalar_type());
  }
}

// Empty where NCCL should only move the terms: it has no complex product, and its min and max drop
// a NaN, which every other route keeps.
std::optional<Operation> operation_for(const at::Tensor& term, Reduction op) {
  switch (op) {
    case Reduction::kSum:
      return Operation::kSum;
    case Reduction::kMean:
      return Operation::kAverage;
    case Reduction::kProd:
      return term.is_complex() ? std::nullopt : std::optional(Operation::kProd);
    default:
      if (term.is_floating_point()) {
        return std::nullopt;
      }
      return op == Reduction::kMin ? Operation::kMin : Operation::kMax;
  }
}

// NCCL's all-gather and reduce-scatter take equal pieces, in its own order of the GPUs.
bool are_regular(at::TensorList pieces) {
  return std::ranges::is_sorted(pieces, {}, &at::Tensor::get_device) &&
         std::ranges::all_of(
             pieces, [&](const at::Tensor& piece) { return piece.numel() == pieces[0].numel(); });
}

void add_reduce(Group& group, const GpuSet& gpus, at::TensorList terms, const at::Tensor& total,
                Operation operation) {
  for (const auto& term : terms) {
    void* result = term.device() == total.device() ? total.mutable_data_ptr() : nullptr;
    group.add(term.device(), &Library::reduce, term.const_data_ptr(), result, total.numel(),
              type_of(total), operation, gpus.rank_of(total.device()));
  }
}

class NcclTransport final : public Transport {
 public:
  const char* name() const override { return "nccl"; }

  void move(Transfers transfers, Devices ranks) const override {
    std::vector<Transfer> dense;
    dense.reserve(transfers.size());
    Landings landings;
    for (const auto& transfer : transfers) {
      if (transfer.source.device() == transfer.target.device()) {
        copy_on_one_stream(transfer);
      } else {
        dense.push_back(made_dense(transfer, landings));
      }
    }
    const GpuSet gpus(ranks);
    nccl::launch(gpus, [&](Group& group) {
      for (const auto& [source, target] : dense) {
        group.add(source.device(), &Library::send, source.const_data_ptr(), source.nbytes(), kBytes,
                  gpus.rank_of(target.device()));
        group.add(target.device(), &Library::receive, target.mutable_data_ptr(), target.nbytes(),
                  kBytes, gpus.rank_of(source.device()));
      }
    });
    landings.finish();
  }

  void broadcast(const at::Tensor& source, at::TensorList targets) const override {
    auto devices = devices_of(targets);
    if (std::ranges::find(devices, source.device()) == devices.end()) {
      devices.push_back(source.device());  // in place, which writes nothing
    }
    const GpuSet gpus(devices);
    nccl::launch(gpus, [&](Group& group) {
      for (size_t i = 0; i < devices.size(); ++i) {
        const auto& receiver = i < targets.size() ? targets[i] : source;
        const auto& sent = receiver.device() == source.device() ? source : receiver;
        group.add(receiver.device(), &Library::broadcast, sent.const_data_ptr(),
                  const_cast<void*>(receiver.const_data_ptr()), source.nbytes(), kBytes,
                  gpus.rank_of(source.device()));
      }
    });
  }

  void reduce(at::TensorList terms, const at::Tensor& total, Reduction op) const override {
    const auto operation = operation_for(total, op);
    if (!operation) {
      return Transport::reduce(terms, total, op);
    }
    const GpuSet gpus(devices_of(terms));
    nccl::launch(gpus, [&](Group& group) { add_reduce(group, gpus, terms, total, *operation); });
  }

  void all_reduce(at::TensorList terms, at::TensorList totals, Reduction op) const override {
    const auto operation = operation_for(terms[0], op);
    if (!operation) {
      return Transport::all_reduce(terms, totals, op);
    }
    nccl::launch(GpuSet(devices_of(terms)), [&](Group& group) {
      for (size_t i = 0; i < terms.size(); ++i) {
        group.add(terms[i].device(), &Library::all_reduce, terms[i].const_data_ptr(),
                  totals[i].mutable_data_ptr(), terms[i].numel(), type_of(terms[i]), *operation);
      }
    });
  }

  void all_gather(at::TensorList pieces, at::TensorList wholes) const override {
    if (!are_regular(pieces)) {
      return Transport::all_gather(pieces, wholes);
    }
    nccl::launch(GpuSet(devices_of(pieces)), [&](Group& group) {
      for (size_t i = 0; i < pieces.size(); ++i) {
        group.add(pieces[i].device(), &Library::all_gather, pieces[i].const_data_ptr(),
                  wholes[i].mutable_data_ptr(), pieces[i].nbytes(), kBytes);
      }
    });
  }

  void reduce_scatter(at::TensorList terms, at::TensorList totals, Reduction op) const override {
    const auto operation = operation_for(terms[0], op);
    if (!operation) {
      return Transport::reduce_scatter(terms, totals, op);
    }
    const GpuSet gpus(devices_of(terms));
    if (are_regular(totals)) {
      return nccl::launch(gpus, [&](Group& group) {
        for (size_t i = 0; i < terms.size(); ++i) {
          group.add(terms[i].device(), &Library::reduce_scatter, terms[i].const_data_ptr(),
                    totals[i].mutable_data_ptr(), totals[i].numel(), type_of(terms[i]), *operation);
        }
      });
    }
    const auto parts = split_each(terms, totals);
    nccl::launch(gpus, [&](Group& group) {
      for (size_t i = 0; i < totals.size(); ++i) {
        if (totals[i].numel() > 0) {
          add_reduce(group, gpus, parts[i], totals[i], *operation);
        }
      }
    });
  }
};

}  // namespace

const Transport& nccl_transport() {
  static const auto& transport = *new NcclTransport;
  return transport;
}

}  // namespace gpucomm::transports
