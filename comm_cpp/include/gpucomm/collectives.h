// Collectives: each takes one tensor from every rank, and gives every rank one on its own device.
//
// The rules of primitives.h on ranks, streams, threads and gradients apply. In the `_out` forms,
// `out[i]` must be on the device of `tensors[i]`, and may overlap an input only as stated.
#pragma once

#include <gpucomm/primitives.h>

namespace gpucomm {

/// How the ranks' elements are combined.
///
/// Integers wrap. Booleans are or-ed by `kSum` and `kMax`, and and-ed by `kProd` and `kMin`.
/// `kMean` needs a floating or complex dtype. `kMin` and `kMax` need a real one, and give NaN if
/// any rank has one. Only `kSum` and `kMean` take sparse tensors, or tensors that need a gradient.
enum class Reduction { kSum, kMean, kProd, kMin, kMax };

/// Entry `[i][j]` is the number of rows that rank i sends to rank j.
using SplitSizes = std::vector<std::vector<int64_t>>;

/// Gives every rank the reduction of `tensors`.
Tensors all_reduce(at::TensorList tensors, Reduction op = Reduction::kSum);
/// `out[i]` may be `tensors[i]`.
void all_reduce_out(at::TensorList tensors, at::TensorList out, Reduction op = Reduction::kSum);

/// Gives every rank the concatenation of `tensors` along dim 0, in which their sizes may differ.
Tensors all_gather_into_tensor(at::TensorList tensors);
/// `tensors[i]` may be its own rows of `out[i]`.
void all_gather_into_tensor_out(at::TensorList tensors, at::TensorList out);

/// Reduces `tensors`, splits the result along dim 0, and gives piece i to rank i. Without
/// `chunk_sizes` the pieces are equal, so the number of ranks must divide the number of rows.
Tensors reduce_scatter(at::TensorList tensors, Reduction op = Reduction::kSum,
                       at::OptionalIntArrayRef chunk_sizes = std::nullopt);
/// The pieces have the sizes of `out`. `out[i]` may be its own rows of `tensors[i]`.
void reduce_scatter_out(at::TensorList tensors, at::TensorList out, Reduction op = Reduction::kSum);

/// Splits each tensor along dim 0, and gives rank j the concatenation of every rank's piece j.
/// Without `split_sizes` each tensor is split equally. Pieces may be empty.
Tensors all_to_all_single(at::TensorList tensors,
                          const std::optional<SplitSizes>& split_sizes = std::nullopt);
/// `out[i]` may be `tensors[i]`, at the cost of a copy.
void all_to_all_single_out(at::TensorList tensors, at::TensorList out,
                           const std::optional<SplitSizes>& split_sizes = std::nullopt);

}  // namespace gpucomm
