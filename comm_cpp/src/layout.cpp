#include "layout.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>

namespace gpucomm {
namespace {

at::Tensor view_of_storage(const at::Tensor& base, at::ScalarType dtype, at::IntArrayRef sizes,
                           at::IntArrayRef strides, int64_t storage_offset) {
  const auto backend = base.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(base.storage()), c10::DispatchKeySet(backend), c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, storage_offset);
  return view;
}

// The stride of a dimension of size one addresses nothing, so it may be anything.
bool has_strides(const at::Tensor& tensor, at::IntArrayRef strides) {
  const auto sizes = tensor.sizes();
  const auto own = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && own[dim] != strides[dim]) {
      return false;
    }
  }
  return true;
}

bool start_together(const at::Tensor& a, const at::Tensor& b) {
  return a.is_meta() ? a.is_alias_of(b) && a.storage_offset() == b.storage_offset()
                     : a.const_data_ptr() == b.const_data_ptr();
}

}  // namespace

at::DimVector dense_strides(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) {
    return at::DimVector(tensor.strides());
  }
  return at::DimVector(at::infer_dense_strides(tensor.sizes(), tensor.strides()));
}

at::DimVector strides_by_rows(const at::Tensor& tensor) {
  at::DimVector strides(tensor.dim());
  if (tensor.dim() > 1) {
    std::ranges::copy(at::infer_dense_strides(tensor.sizes().slice(1), tensor.strides().slice(1)),
                      strides.begin() + 1);
  }
  strides[0] = c10::multiply_integers(tensor.sizes().slice(1));
  return strides;
}

at::MemoryFormat common_format(at::TensorList tensors) {
  const auto format = tensors[0].suggest_memory_format();
  const bool agree = std::ranges::all_of(
      tensors, [&](const at::Tensor& tensor) { return tensor.suggest_memory_format() == format; });
  return agree ? format : at::MemoryFormat::Contiguous;
}

std::vector<int64_t> sizes_along(at::TensorList tensors, int64_t dim) {
  std::vector<int64_t> sizes;
  sizes.reserve(tensors.size());
  for (const auto& tensor : tensors) {
    sizes.push_back(tensor.size(dim));
  }
  return sizes;
}

bool is_stored_as(const at::Tensor& tensor, at::IntArrayRef strides) {
  return !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor() &&
         has_strides(tensor, strides);
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.device() == b.device() && start_together(a, b) && a.dtype() == b.dtype() &&
         a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() && a.sizes() == b.sizes() &&
         has_strides(a, b.strides());
}

at::Tensor empty_like_on(const at::Tensor& tensor, at::Device device) {
  return at::empty_strided(tensor.sizes(), dense_strides(tensor), tensor.options().device(device));
}

at::Tensor empty_piece_on(const at::Tensor& tensor, int64_t dim, int64_t size, at::Device device) {
  at::DimVector shape(tensor.sizes());
  shape[dim] = size;
  const auto options = tensor.options().device(device);
  return tensor.is_contiguous()
             ? at::empty(shape, options)
             : at::empty_strided(shape, at::infer_dense_strides(shape, tensor.strides()), options);
}

at::Tensor safe_from(const at::Tensor& input, at::TensorList out) {
  const bool may_be_overwritten = std::ranges::any_of(out, [&](const at::Tensor& target) {
    return target.is_alias_of(input) && !is_same_view(target, input) &&
           !(target.is_non_overlapping_and_dense() && input.is_non_overlapping_and_dense());
  });
  return may_be_overwritten ? input.clone() : input;
}

at::Tensor stored_as(const at::Tensor& tensor, at::IntArrayRef strides) {
  if (is_stored_as(tensor, strides)) {
    return tensor;
  }
  return at::empty_strided(tensor.sizes(), strides, tensor.options()).copy_(tensor);
}

at::Tensor alias(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                 int64_t offset) {
  return view_of_storage(base, base.scalar_type(), sizes, strides, base.storage_offset() + offset);
}

at::Tensor as_flat(const at::Tensor& dense, std::optional<at::ScalarType> dtype) {
  const auto read_as = dtype.value_or(dense.scalar_type());
  const auto parts = static_cast<int64_t>(dense.itemsize() / c10::elementSize(read_as));
  return view_of_storage(dense, read_as, {dense.numel() * parts}, {1},
                         dense.storage_offset() * parts);
}

std::vector<Tensors> split_each(at::TensorList flats, at::IntArrayRef sizes) {
  std::vector<Tensors> pieces(sizes.size());
  int64_t start = 0;
  for (size_t i = 0; i < sizes.size(); start += sizes[i++]) {
    pieces[i].reserve(flats.size());
    for (const auto& flat : flats) {
      pieces[i].push_back(alias(flat, sizes[i], {1}, start));
    }
  }
  return pieces;
}

Landing::Landing(const at::Tensor& target, at::IntArrayRef strides,
                 std::optional<at::ScalarType> dtype)
    : target_(target), buffer_(target) {
  const auto needed = dtype.value_or(target.scalar_type());
  if (needed != target.scalar_type() || !is_stored_as(target, strides)) {
    buffer_ = at::empty_strided(target.sizes(), strides, target.options().dtype(needed));
  }
}

void Landing::finish() const {
  if (!buffer_.is_same(target_)) {
    target_.copy_(buffer_);
  }
}

void finish(at::ArrayRef<Landing> landings) { std::ranges::for_each(landings, &Landing::finish); }

}  // namespace gpucomm
