// How a tensor's elements lie in memory.
#pragma once

#include <gpucomm/primitives.h>

namespace gpucomm {

// The strides of a gapless copy that keeps the tensor's order of dimensions.
at::DimVector dense_strides(const at::Tensor& tensor);

// The same with dim 0 outermost, so that they suit any number of rows.
at::DimVector strides_by_rows(const at::Tensor& tensor);

// The format of a concatenation, as `at::cat` chooses it.
at::MemoryFormat common_format(at::TensorList tensors);

std::vector<int64_t> sizes_along(at::TensorList tensors, int64_t dim);
std::vector<at::Device> devices_of(at::TensorList tensors);

// Whether the tensor's bytes are exactly its values, laid out with these dense strides.
bool is_stored_as(const at::Tensor& tensor, at::IntArrayRef strides);

// Whether the storages of two strided tensors meet. Distinct ones can, if they came from NumPy or
// DLPack. It is inline because a collective asks it of every pair of tensors.
inline bool may_share_memory(const at::Tensor& a, const at::Tensor& b) {
  const auto& one = a.unsafeGetTensorImpl()->unsafe_storage();
  const auto& other = b.unsafeGetTensorImpl()->unsafe_storage();
  const auto start = reinterpret_cast<uintptr_t>(one.data());
  const auto other_start = reinterpret_cast<uintptr_t>(other.data());
  if (start == 0 || other_start == 0) {  // meta or empty
    return one.unsafeGetStorageImpl() == other.unsafeGetStorageImpl();
  }
  return start < other_start + other.nbytes() && other_start < start + one.nbytes();
}

// Whether strided views that interleave have an element in common is too costly to decide.
enum class Overlap { kNone, kPossible, kCertain };
Overlap overlap_of(const at::Tensor& a, const at::Tensor& b);

// Whether two tensors are the same elements of the same memory.
bool is_same_view(const at::Tensor& a, const at::Tensor& b);

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options);
at::Tensor allocate(at::IntArrayRef sizes, at::MemoryFormat format, at::TensorOptions options);
at::Tensor empty_like_on(const at::Tensor& tensor, at::Device device);
// The same for a piece of the tensor, of `size` along `dim`.
at::Tensor empty_piece_on(const at::Tensor& tensor, int64_t dim, int64_t size, at::Device device);

// The input, or a copy if one of `out` may write its memory other than element for element. The
// checks have refused dense tensors that overlap in any way but the call's own in-place form.
at::Tensor safe_from(const at::Tensor& input, at::TensorList out);

// The tensor itself if it is stored with these strides, or else a copy that is.
at::Tensor stored_as(const at::Tensor& tensor, at::IntArrayRef strides);

// A tensor over `base`'s memory with its own version counter, and no link to `base` in autograd.
// It skips the dispatcher, since a step makes thousands.
at::Tensor alias(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                 int64_t offset);

// `split_with_sizes`, without its cost in the dispatcher.
Tensors split_along(const at::Tensor& tensor, at::IntArrayRef sizes, int64_t dim);

// A dense tensor's memory as one dimension, read as `dtype` if that is given.
at::Tensor as_flat(const at::Tensor& dense, std::optional<at::ScalarType> dtype = std::nullopt);

// Cuts the memory of each of the dense `wholes` into tensors like the dense `pieces`. Entry
// `[i][j]` is piece i of whole j.
std::vector<Tensors> split_each(at::TensorList wholes, at::TensorList pieces);

// Dense memory to receive results in.
class Landings {
 public:
  // The target itself if it is laid out as required, or else a temporary.
  at::Tensor add(const at::Tensor& target, at::IntArrayRef strides,
                 std::optional<at::ScalarType> dtype = std::nullopt);
  // Copies each temporary to its target.
  void finish() const;

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> temporaries_;
};

}  // namespace gpucomm
