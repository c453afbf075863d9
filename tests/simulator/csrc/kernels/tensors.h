// Seeing CUDA tensors from the host. Simulated device memory is host memory, so a CPU tensor can
// alias it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <map>
#include <vector>

#include "machine/span.h"

namespace cudasim::kernels {

// Autograd and autocast have already seen the CUDA operation, so must not see its host version.
class HostDispatchGuard {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset};
};

using HostStorages = std::map<const c10::StorageImpl*, c10::Storage>;

// A CPU tensor over the same bytes, which does not keep them alive. Aliases made with the same
// `storages` share storage as their originals do, so that ATen's overlap checks still work.
at::Tensor host_alias(const at::Tensor& tensor, HostStorages* storages = nullptr);

// Appends the contiguous runs of the tensor's elements.
void add_spans(const at::Tensor& tensor, std::vector<Span>& spans);

// Copies `host` to a new tensor on `device` without a CUDA call, and appends what that wrote.
at::Tensor to_device(const at::Tensor& host, at::Device device, std::vector<Span>& writes);

// Replaces every defined tensor inside a boxed value with `change(tensor)`.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? change(value.toTensor()) : value;
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    list.set(i, map_tensors(list.get(i), change));
  }
  return list;
}

template <typename Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  map_tensors(value, [&](const at::Tensor& tensor) {
    visit(tensor);
    return tensor;
  });
}

}  // namespace cudasim::kernels
