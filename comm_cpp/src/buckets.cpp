#include "buckets.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <bit>
#include <map>

#include "below_autograd.h"
#include "layout.h"

namespace gpucomm {
namespace {

// cuBLAS and cuDNN choose kernels by alignment, up to 256 bytes. A smaller tensor is aligned to
// about its own size, so that padding never outweighs data by much.
int64_t aligned_offset(int64_t offset, const at::Tensor& tensor) {
  const size_t bytes = std::clamp<size_t>(std::bit_floor(tensor.nbytes()), 16, 256);
  const auto step = static_cast<int64_t>(bytes / tensor.itemsize());
  return (offset + step - 1) / step * step;
}

std::vector<Bucket> plan(at::TensorList tensors, int64_t limit,
                         int64_t (*next_offset)(int64_t, const at::Tensor&)) {
  std::vector<Bucket> buckets;
  std::map<std::pair<at::ScalarType, bool>, size_t> open;  // the newest bucket of each kind
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = tensors[i];
    if (!tensor.defined()) {
      continue;
    }
    const std::pair kind(tensor.scalar_type(), tensor.requires_grad());
    const auto found = open.find(kind);
    int64_t offset = found == open.end() ? 0 : next_offset(buckets[found->second].numel, tensor);
    if (found == open.end() || (offset + tensor.numel()) * tensor.element_size() > limit) {
      open[kind] = buckets.size();
      buckets.push_back({kind.first, kind.second});
      offset = 0;
    }
    auto& bucket = buckets[open[kind]];
    bucket.slots.push_back(
        {i, offset, tensor.numel(), at::DimVector(tensor.sizes()), dense_strides(tensor)});
    bucket.numel = offset + tensor.numel();
  }
  return buckets;
}

}  // namespace

at::Tensor Slot::view_in(const at::Tensor& flat) const {
  return alias(flat, sizes, strides, offset);
}

Tensors Bucket::select(at::TensorList tensors) const {
  Tensors selected;
  selected.reserve(slots.size());
  for (const auto& slot : slots) {
    selected.push_back(tensors[slot.index]);
  }
  return selected;
}

at::Tensor Bucket::empty(at::Device device) const {
  return allocate({numel}, at::MemoryFormat::Contiguous, at::TensorOptions(device).dtype(dtype));
}

at::Tensor Bucket::flatten(at::TensorList tensors) const {
  const BelowAutograd below;
  Tensors pieces;
  pieces.reserve(2 * slots.size() + 1);
  std::vector<std::pair<size_t, int64_t>> gaps;  // (position among the pieces, length)
  int64_t end = 0;
  int64_t longest_gap = 0;
  const auto skip_to = [&](int64_t offset) {
    if (offset > end) {
      gaps.emplace_back(pieces.size(), offset - end);
      longest_gap = std::max(longest_gap, offset - end);
      pieces.emplace_back();
    }
  };
  const at::Tensor* packed = nullptr;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (tensors[i].defined()) {
      skip_to(slots[i].offset);
      auto dense = stored_as(tensors[i], slots[i].strides);
      pieces.push_back(dense.dim() == 1 ? std::move(dense) : as_flat(dense));
      packed = &tensors[i];
      end = slots[i].offset + slots[i].numel;
    }
  }
  skip_to(numel);
  if (!gaps.empty()) {
    const auto zeros = at::zeros({longest_gap}, packed ? packed->options() : at::TensorOptions());
    std::map<int64_t, at::Tensor> by_length;
    for (const auto& [position, length] : gaps) {
      auto& gap = by_length[length];
      pieces[position] = gap.defined() ? gap : gap = alias(zeros, {length}, {1}, 0);
    }
  }
  return pieces.size() == 1 ? as_flat(pieces[0]) : at::cat(pieces);
}

std::vector<Bucket> plan_buckets(at::TensorList tensors, int64_t limit) {
  return plan(tensors, limit, aligned_offset);
}

std::vector<Bucket> plan_tight_buckets(at::TensorList tensors, int64_t limit) {
  return plan(tensors, limit, [](int64_t offset, const at::Tensor&) { return offset; });
}

bool fits_in_bucket(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace gpucomm
