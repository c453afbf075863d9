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

// Whether the tensor's bytes are exactly its values, laid out with these dense strides.
bool is_stored_as(const at::Tensor& tensor, at::IntArrayRef strides);

// Whether two tensors are the same elements of the same memory.
bool is_same_view(const at::Tensor& a, const at::Tensor& b);

at::Tensor empty_like_on(const at::Tensor& tensor, at::Device device);
// The same for a piece of the tensor, of `size` along `dim`.
at::Tensor empty_piece_on(const at::Tensor& tensor, int64_t dim, int64_t size, at::Device device);

// The input, or a copy if one of `out` may write its memory other than element for element. The
// checks refuse an overlap that is certain; one between strided views is too costly to decide.
at::Tensor safe_from(const at::Tensor& input, at::TensorList out);

// The tensor itself if it is stored with these strides, or else a copy that is.
at::Tensor stored_as(const at::Tensor& tensor, at::IntArrayRef strides);

// A tensor over `base`'s memory with its own version counter, and no link to `base` in autograd.
// It skips the dispatcher, since a step makes thousands.
at::Tensor alias(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                 int64_t offset);

// A dense tensor's memory as one dimension, read as `dtype` if that is given.
at::Tensor as_flat(const at::Tensor& dense, std::optional<at::ScalarType> dtype = std::nullopt);

// Splits each flat tensor into `sizes`. Entry `[i][j]` is piece i of tensor j.
std::vector<Tensors> split_each(at::TensorList flats, at::IntArrayRef sizes);

// Dense memory to receive a result in: the target's own if that is laid out as required, or else
// a temporary, which `finish` copies to the target.
class Landing {
 public:
  Landing(const at::Tensor& target, at::IntArrayRef strides,
          std::optional<at::ScalarType> dtype = std::nullopt);

  const at::Tensor& buffer() const { return buffer_; }
  void finish() const;

 private:
  at::Tensor target_;
  at::Tensor buffer_;
};

void finish(at::ArrayRef<Landing> landings);

}  // namespace gpucomm
