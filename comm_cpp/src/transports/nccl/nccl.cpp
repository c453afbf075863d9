// The transport between distinct GPUs: one launch serves all ranks, with no events.
#include <algorithm>

#include "../../checks.h"
#include "../../layout.h"
#include "../transport.h"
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

std::pair<Type, Operation> addition_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBool:
      return {Type::kUint8, Operation::kMax};  // a sum would leave bytes above 1
    case at::kByte:
      return {Type::kUint8, Operation::kSum};
    case at::kChar:
      return {Type::kInt8, Operation::kSum};
    case at::kInt:
      return {Type::kInt32, Operation::kSum};
    case at::kLong:
      return {Type::kInt64, Operation::kSum};
    case at::kHalf:
      return {Type::kFloat16, Operation::kSum};
    case at::kBFloat16:
      return {Type::kBfloat16, Operation::kSum};
    case at::kFloat:
      return {Type::kFloat32, Operation::kSum};
    case at::kDouble:
      return {Type::kFloat64, Operation::kSum};
    default:
      TORCH_INTERNAL_ASSERT(false, "NCCL cannot sum ", dtype);
  }
}

class NcclTransport final : public Transport {
 public:
  const char* name() const override { return "nccl"; }

  void move(Transfers transfers) const override {
    std::vector<at::Device> devices;
    std::vector<Transfer> dense;
    std::vector<Landing> landings;
    for (const auto& [source, target] : transfers) {
      devices.insert(devices.end(), {source.device(), target.device()});
      if (source.device() == target.device()) {
        target.copy_(source);
        continue;
      }
      const auto strides = dense_strides(target.is_non_overlapping_and_dense() ? target : source);
      dense.push_back(
          {stored_as(source, strides), landings.emplace_back(target, strides).buffer()});
    }
    const GpuSet gpus(devices);
    nccl::launch(gpus, [&](Group& group) {
      for (const auto& [source, target] : dense) {
        group.add(source.device(), &Library::send, source.const_data_ptr(), source.nbytes(), kBytes,
                  gpus.rank_of(target.device()));
        group.add(target.device(), &Library::receive, target.mutable_data_ptr(), target.nbytes(),
                  kBytes, gpus.rank_of(source.device()));
      }
    });
    std::ranges::for_each(landings, &Landing::finish);
  }

  void broadcast(const at::Tensor& source, at::TensorList targets) const override {
    auto receivers = targets.vec();
    if (std::ranges::find(targets, source.device(), &at::Tensor::device) == targets.end()) {
      receivers.push_back(source);  // in place, which writes nothing
    }
    const GpuSet gpus(devices_of(receivers));
    nccl::launch(gpus, [&](Group& group) {
      for (const auto& receiver : receivers) {
        const auto& sent = receiver.device() == source.device() ? source : receiver;
        group.add(receiver.device(), &Library::broadcast, sent.const_data_ptr(),
                  const_cast<void*>(receiver.const_data_ptr()), source.nbytes(), kBytes,
                  gpus.rank_of(source.device()));
      }
    });
  }

  void reduce_add(at::TensorList terms, const at::Tensor& total) const override {
    const GpuSet gpus(devices_of(terms));
    const auto addition = addition_of(total.scalar_type());
    nccl::launch(gpus, [&](Group& group) {
      for (const auto& term : terms) {
        void* result = term.device() == total.device() ? total.mutable_data_ptr() : nullptr;
        group.add(term.device(), &Library::reduce, term.const_data_ptr(), result, total.numel(),
                  addition.first, addition.second, gpus.rank_of(total.device()));
      }
    });
  }

  void all_reduce(at::TensorList terms, at::TensorList totals) const override {
    const auto addition = addition_of(terms[0].scalar_type());
    nccl::launch(GpuSet(devices_of(terms)), [&](Group& group) {
      for (size_t i = 0; i < terms.size(); ++i) {
        group.add(terms[i].device(), &Library::all_reduce, terms[i].const_data_ptr(),
                  totals[i].mutable_data_ptr(), terms[i].numel(), addition.first, addition.second);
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
