// Packing many tensors into a few flat buffers, so that each buffer travels in one call.
#pragma once

#include <gpucomm/primitives.h>

namespace gpucomm {

// Where one tensor lies in its bucket's buffer. Offsets and sizes are in elements.
struct Slot {
  size_t index;  // in the list that was planned
  int64_t offset;
  int64_t numel;
  at::DimVector sizes;
  at::DimVector strides;

  at::Tensor view_in(const at::Tensor& flat) const;
};

struct Bucket {
  at::ScalarType dtype;
  bool requires_grad;
  int64_t numel = 0;
  std::vector<Slot> slots = {};

  // This bucket's tensors out of a list like the one that was planned.
  Tensors select(at::TensorList tensors) const;

  at::Tensor empty(at::Device device) const;

  // Takes one tensor for each slot; an undefined one stands for zeros. A lone tensor that is laid
  // out as its slot is not copied.
  at::Tensor flatten(at::TensorList tensors) const;
};

// Groups dense tensors by dtype and by `requires_grad`, in order, up to `limit` bytes a bucket.
// Each keeps its order of dimensions. Undefined tensors are left out.
std::vector<Bucket> plan_buckets(at::TensorList tensors, int64_t limit);

// The same without alignment, which leaves no gaps to fill.
std::vector<Bucket> plan_tight_buckets(at::TensorList tensors, int64_t limit);

// Whether a tensor is plain dense memory, as opposed to sparse or a subclass with its own kernels.
bool fits_in_bucket(const at::Tensor& tensor);

}  // namespace gpucomm
