// The reductions' names, and the few dtypes in which transports carry them out.
#pragma once

#include <gpucomm/collectives.h>

#include <string_view>

#include "layout.h"

namespace gpucomm {

const char* name_of(Reduction op);
Reduction reduction_named(std::string_view name);

// Restates a reduction of any dtype and layout as one that a transport knows: on dense tensors of a
// basic type, whose elements are all in the order of `strides`.
class DenseReduction {
 public:
  DenseReduction(at::TensorList inputs, at::TensorList out, Reduction op, at::IntArrayRef strides);

  // Brings `totals` to `out`.
  void finish() const;

  Tensors terms;
  Tensors totals;
  Reduction op;

 private:
  Landings landings_;
  // Flipping the top bit gives unsigned integers the order of signed ones.
  std::optional<int64_t> top_bit_;
};

}  // namespace gpucomm
