#include "kernels/tensors.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <utility>

namespace cudasim::kernels {
namespace {

// The (stride, size) of each dimension that moves through memory, innermost first.
std::vector<std::pair<int64_t, int64_t>> moving_dimensions(const at::Tensor& tensor) {
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) > 0) {
      dimensions.emplace_back(tensor.stride(dim), tensor.size(dim));
    }
  }
  std::sort(dimensions.begin(), dimensions.end());
  return dimensions;
}

}  // namespace

at::Tensor host_alias(const at::Tensor& tensor, HostStorages* storages) {
  if (tensor.is_sparse()) {
    return at::_sparse_coo_tensor_unsafe(host_alias(tensor._indices()),
                                         host_alias(tensor._values()), tensor.sizes(),
                                         tensor.options().device(at::kCPU), tensor.is_coalesced());
  }
  c10::Storage storage(c10::Storage::use_byte_size_t{}, tensor.storage().nbytes(),
                       at::DataPtr(tensor.storage().mutable_data(), at::kCPU));
  if (storages) {
    storage = storages->emplace(tensor.storage().unsafeGetStorageImpl(), storage).first->second;
  }
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKey::CPU,
                                                        tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void add_spans(const at::Tensor& tensor, std::vector<Span>& spans) {
  if (tensor.is_sparse()) {
    add_spans(tensor._indices(), spans);
    add_spans(tensor._values(), spans);
    return;
  }
  if (tensor.numel() == 0) {
    return;
  }
  // Inner dimensions lengthen the one run until there is a gap. Each later one repeats all runs.
  int64_t run_length = 1;
  std::vector<int64_t> run_starts = {0};
  for (const auto& [stride, size] : moving_dimensions(tensor)) {
    if (stride == run_length && run_starts.size() == 1) {
      run_length *= size;
      continue;
    }
    const size_t inner_runs = run_starts.size();
    for (int64_t index = 1; index < size; ++index) {
      for (size_t run = 0; run < inner_runs; ++run) {
        run_starts.push_back(run_starts[run] + index * stride);
      }
    }
  }
  const auto* data = static_cast<const char*>(tensor.const_data_ptr());
  for (int64_t start : run_starts) {
    spans.push_back({data + start * tensor.itemsize(), run_length * tensor.itemsize()});
  }
}

at::Tensor to_device(const at::Tensor& host, at::Device device, std::vector<Span>& writes) {
  if (host.is_sparse()) {
    return at::_sparse_coo_tensor_unsafe(to_device(host._indices(), device, writes),
                                         to_device(host._values(), device, writes), host.sizes(),
                                         host.options().device(device), host.is_coalesced());
  }
  const auto dense = host.is_non_overlapping_and_dense() ? host : host.contiguous();
  auto result = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(device));
  host_alias(result).copy_(dense);
  add_spans(result, writes);
  return result;
}

}  // namespace cudasim::kernels
