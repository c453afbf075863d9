#include "layout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>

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

uintptr_t start_of(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.storage().data()) +
         tensor.storage_offset() * tensor.itemsize();
}

uintptr_t end_of(const at::Tensor& tensor) {
  return start_of(tensor) +
         at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// Faulting in fresh memory a small page at a time takes several times as long as filling it.
at::Tensor with_huge_pages(at::Tensor fresh) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  if (fresh.is_cpu() && !at::isTensorSubclassLike(fresh) && fresh.nbytes() >= 2 * kHugePage) {
    const uintptr_t start = (start_of(fresh) + kHugePage - 1) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(start), end_of(fresh) / kHugePage * kHugePage - start,
            MADV_HUGEPAGE);
  }
#endif
  return fresh;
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
  if (tensor.dim() == 2) {
    strides[1] = 1;
  } else if (tensor.dim() > 2) {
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

std::vector<at::Device> devices_of(at::TensorList tensors) {
  std::vector<at::Device> devices;
  devices.reserve(tensors.size());
  for (const auto& tensor : tensors) {
    devices.push_back(tensor.device());
  }
  return devices;
}

bool is_stored_as(const at::Tensor& tensor, at::IntArrayRef strides) {
  return !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor() &&
         has_strides(tensor, strides);
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return may_share_memory(a, b) && start_of(a) == start_of(b) && a.dtype() == b.dtype() &&
         a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() && a.sizes() == b.sizes() &&
         has_strides(a, b.strides());
}

Overlap overlap_of(const at::Tensor& a, const at::Tensor& b) {
  if (!may_share_memory(a, b) || a.numel() == 0 || b.numel() == 0) {
    return Overlap::kNone;
  }
  if (end_of(a) <= start_of(b) || end_of(b) <= start_of(a)) {
    return Overlap::kNone;
  }
  const bool are_dense = a.is_non_overlapping_and_dense() && b.is_non_overlapping_and_dense();
  return are_dense || start_of(a) == start_of(b) ? Overlap::kCertain : Overlap::kPossible;
}

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options) {
  return with_huge_pages(at::empty_strided(sizes, strides, options));
}

at::Tensor allocate(at::IntArrayRef sizes, at::MemoryFormat format, at::TensorOptions options) {
  return with_huge_pages(at::empty(sizes, options, format));
}

at::Tensor empty_like_on(const at::Tensor& tensor, at::Device device) {
  return allocate(tensor.sizes(), dense_strides(tensor), tensor.options().device(device));
}

at::Tensor empty_piece_on(const at::Tensor& tensor, int64_t dim, int64_t size, at::Device device) {
  at::DimVector shape(tensor.sizes());
  shape[dim] = size;
  const auto options = tensor.options().device(device);
  return tensor.is_contiguous()
             ? allocate(shape, at::MemoryFormat::Contiguous, options)
             : allocate(shape, at::infer_dense_strides(shape, tensor.strides()), options);
}

at::Tensor safe_from(const at::Tensor& input, at::TensorList out) {
  const bool may_be_overwritten = std::ranges::any_of(out, [&](const at::Tensor& target) {
    return may_share_memory(target, input) && !is_same_view(target, input) &&
           overlap_of(target, input) != Overlap::kNone &&
           !(target.is_non_overlapping_and_dense() && input.is_non_overlapping_and_dense());
  });
  return may_be_overwritten ? input.clone() : input;
}

at::Tensor stored_as(const at::Tensor& tensor, at::IntArrayRef strides) {
  if (is_stored_as(tensor, strides)) {
    return tensor;
  }
  return allocate(tensor.sizes(), strides, tensor.options()).copy_(tensor);
}

at::Tensor alias(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                 int64_t offset) {
  return view_of_storage(base, base.scalar_type(), sizes, strides, base.storage_offset() + offset);
}

Tensors split_along(const at::Tensor& tensor, at::IntArrayRef sizes, int64_t dim) {
  if (tensor.is_meta() || !is_stored_as(tensor, tensor.strides())) {
    return tensor.split_with_sizes(sizes, dim);
  }
  Tensors pieces;
  pieces.reserve(sizes.size());
  at::DimVector shape(tensor.sizes());
  int64_t start = 0;
  for (const int64_t size : sizes) {
    shape[dim] = size;
    pieces.push_back(alias(tensor, shape, tensor.strides(), start * tensor.stride(dim)));
    start += size;
  }
  return pieces;
}

at::Tensor as_flat(const at::Tensor& dense, std::optional<at::ScalarType> dtype) {
  const auto read_as = dtype.value_or(dense.scalar_type());
  const auto parts = static_cast<int64_t>(dense.itemsize() / c10::elementSize(read_as));
  return view_of_storage(dense, read_as, {dense.numel() * parts}, {1},
                         dense.storage_offset() * parts);
}

std::vector<Tensors> split_each(at::TensorList wholes, at::TensorList pieces) {
  std::vector<Tensors> parts(pieces.size());
  int64_t start = 0;
  for (size_t i = 0; i < pieces.size(); start += pieces[i++].numel()) {
    parts[i].reserve(wholes.size());
    for (const auto& whole : wholes) {
      parts[i].push_back(alias(whole, pieces[i].sizes(), pieces[i].strides(), start));
    }
  }
  return parts;
}

at::Tensor Landings::add(const at::Tensor& target, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype) {
  const auto needed = dtype.value_or(target.scalar_type());
  if (needed == target.scalar_type() && is_stored_as(target, strides)) {
    return target;
  }
  const auto temporary = allocate(target.sizes(), strides, target.options().dtype(needed));
  return temporaries_.emplace_back(temporary, target).first;
}

void Landings::finish() const {
  for (const auto& [temporary, target] : temporaries_) {
    target.copy_(temporary);
  }
}

}  // namespace gpucomm
