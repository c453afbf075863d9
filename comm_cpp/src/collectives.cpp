#include <c10/util/accumulate.h>
#include <gpucomm/collectives.h>

#include <algorithm>

#include "autograd/linear.h"
#include "below_autograd.h"
#include "checks.h"
#include "layout.h"
#include "ops.h"
#include "reduction.h"
#include "sparse.h"
#include "splits.h"

namespace gpucomm {
namespace {

void check_reduced(const Check& check, at::TensorList tensors, Reduction op) {
  check.terms(tensors, {"tensors"}, op);
  if (op != Reduction::kSum && op != Reduction::kMean) {
    check.that(!sparse::any(tensors), "op is '", name_of(op),
               "', but sparse tensors can only take sum or mean");
    check.that(!autograd::is_tracked(tensors), "a tensor requires grad, but op '", name_of(op),
               "' is not differentiable; detach the tensors, or call it under torch.no_grad()");
  }
}

// Each rank gets a new tensor of `rows(rank)` rows, to receive rows of all `tensors`.
template <typename Rows>
Tensors empty_concatenations(at::TensorList tensors, Rows rows) {
  const auto format = common_format(tensors);
  at::DimVector shape(tensors[0].sizes());
  Tensors out;
  out.reserve(tensors.size());
  for (size_t rank = 0; rank < tensors.size(); ++rank) {
    shape[0] = rows(rank);
    out.push_back(allocate(shape, format, tensors[rank].options()));
  }
  return out;
}

// Turns a sum over `ranks`, or its gradient, into that of `op`.
at::Tensor scaled_for(Reduction op, const at::Tensor& sum, size_t ranks) {
  return op == Reduction::kMean ? sum.div(static_cast<int64_t>(ranks)) : sum;
}

// For terms that a collective does not take, being sparse or missing on some ranks.
at::Tensor reduce_on_one_rank(at::TensorList terms, Reduction op, size_t ranks) {
  return scaled_for(op, reduce_add(terms, terms[0].device()), ranks);
}

// Sparse results change size, so they cannot be received in place.
void copy_results(const Check& check, at::TensorList results, at::TensorList out) {
  check.one_for_each_rank(out, results);
  for (size_t rank = 0; rank < out.size(); ++rank) {
    check.alike(out[rank], Name{"out"}[rank], results[rank], {"its result"});
  }
  check.all_writable(out, {"out"});
  for (size_t rank = 0; rank < out.size(); ++rank) {
    out[rank].copy_(results[rank]);
  }
}

}  // namespace

Tensors all_reduce(at::TensorList tensors, Reduction op) {
  check_reduced(Check("all_reduce"), tensors, op);
  if (sparse::any(tensors)) {
    return broadcast(reduce_on_one_rank(tensors, op, tensors.size()), devices_of(tensors));
  }
  Tensors out;
  {
    const BelowAutograd below;
    for (const auto& tensor : tensors) {
      out.push_back(empty_like_on(tensors[0], tensor.device()));
    }
    ops::all_reduce_(tensors, out, name_of(op));
  }
  if (autograd::is_tracked(tensors)) {
    autograd::record("AllReduce", tensors, out,
                     [ranks = devices_of(out), op](const Tensors& gradients) {
                       const auto defined = autograd::defined_among(gradients);
                       return defined.size() == ranks.size()
                                  ? all_reduce(gradients, op)
                                  : broadcast(reduce_on_one_rank(defined, op, ranks.size()), ranks);
                     });
  }
  return out;
}

void all_reduce_out(at::TensorList tensors, at::TensorList out, Reduction op) {
  const Check check("all_reduce");
  check_reduced(check, tensors, op);
  check.out_list(out, tensors);
  if (sparse::any(tensors)) {
    return copy_results(check, all_reduce(tensors, op), out);
  }
  ops::all_reduce_(tensors, out, name_of(op));
}

Tensors all_gather_into_tensor(at::TensorList tensors) {
  Check("all_gather_into_tensor").pieces(tensors, 0);
  if (sparse::any(tensors)) {
    return broadcast(gather(tensors, 0, tensors[0].device()), devices_of(tensors));
  }
  const auto sizes = sizes_along(tensors, 0);
  Tensors out;
  {
    const BelowAutograd below;
    out = empty_concatenations(tensors, [rows = c10::sum_integers(sizes)](size_t) { return rows; });
    ops::all_gather_into_tensor_(tensors, out);
  }
  if (autograd::is_tracked(tensors)) {
    autograd::record("AllGatherIntoTensor", tensors, out,
                     [ranks = devices_of(out), sizes](const Tensors& gradients) {
                       const auto defined = autograd::defined_among(gradients);
                       return defined.size() == ranks.size()
                                  ? reduce_scatter(gradients, Reduction::kSum, sizes)
                                  : scatter(reduce_add(defined, defined[0].device()), ranks, sizes);
                     });
  }
  return out;
}

void all_gather_into_tensor_out(at::TensorList tensors, at::TensorList out) {
  const Check check("all_gather_into_tensor");
  check.pieces(tensors, 0);
  check.out_list(out, tensors);
  if (sparse::any(tensors)) {
    return copy_results(check, all_gather_into_tensor(tensors), out);
  }
  ops::all_gather_into_tensor_(tensors, out);
}

Tensors reduce_scatter(at::TensorList tensors, Reduction op, at::OptionalIntArrayRef chunk_sizes) {
  const Check check("reduce_scatter");
  check_reduced(check, tensors, op);
  check.dim(0, tensors[0], {"tensors", 0});
  const auto sizes = chunk_sizes ? chunk_sizes->vec() : equal_split(check, tensors, 0);
  check.split(sizes, {"chunk_sizes"}, tensors.size(), tensors[0], {"tensors", 0}, 0);
  if (sparse::any(tensors)) {
    return scatter(reduce_on_one_rank(tensors, op, tensors.size()), devices_of(tensors), sizes);
  }
  Tensors out;
  {
    const BelowAutograd below;
    for (size_t rank = 0; rank < tensors.size(); ++rank) {
      out.push_back(empty_piece_on(tensors[0], 0, sizes[rank], tensors[rank].device()));
    }
    ops::reduce_scatter_(tensors, out, name_of(op));
  }
  if (autograd::is_tracked(tensors)) {
    autograd::record("ReduceScatter", tensors, out,
                     [ranks = devices_of(out), sizes, op](const Tensors& gradients) {
                       auto pieces = autograd::materialized(gradients, sizes, 0, ranks);
                       for (auto& piece : pieces) {
                         piece = scaled_for(op, piece, ranks.size());
                       }
                       return all_gather_into_tensor(pieces);
                     });
  }
  return out;
}

void reduce_scatter_out(at::TensorList tensors, at::TensorList out, Reduction op) {
  const Check check("reduce_scatter");
  check_reduced(check, tensors, op);
  check.out_list(out, tensors);
  if (sparse::any(tensors)) {
    check.dim(0, tensors[0], {"tensors", 0});
    check.one_for_each_rank(out, tensors);
    const auto sizes = check.pieces_of(out, {"out"}, tensors[0], {"tensors", 0}, 0);
    return copy_results(check, reduce_scatter(tensors, op, sizes), out);
  }
  ops::reduce_scatter_(tensors, out, name_of(op));
}

Tensors all_to_all_single(at::TensorList tensors, const std::optional<SplitSizes>& split_sizes) {
  const Check check("all_to_all_single");
  check.pieces(tensors, 0);
  const auto sent = checked_splits(check, tensors, split_sizes);
  if (sparse::any(tensors)) {
    return sparse::all_to_all(tensors, sent);
  }
  const auto received = transposed(sent);
  Tensors out;
  {
    const BelowAutograd below;
    out = empty_concatenations(tensors,
                               [&](size_t rank) { return c10::sum_integers(received[rank]); });
    ops::all_to_all_single_(tensors, out, c10::fromIntArrayRefKnownNonNegative(flattened(sent)));
  }
  if (autograd::is_tracked(tensors)) {
    autograd::record(
        "AllToAllSingle", tensors, out,
        [ranks = devices_of(out), sizes = sizes_along(out, 0), received](const Tensors& gradients) {
          return all_to_all_single(autograd::materialized(gradients, sizes, 0, ranks), received);
        });
  }
  return out;
}

void all_to_all_single_out(at::TensorList tensors, at::TensorList out,
                           const std::optional<SplitSizes>& split_sizes) {
  const Check check("all_to_all_single");
  check.pieces(tensors, 0);
  const auto sent = checked_splits(check, tensors, split_sizes);
  check.out_list(out, tensors);
  if (sparse::any(tensors)) {
    return copy_results(check, sparse::all_to_all(tensors, sent), out);
  }
  ops::all_to_all_single_(tensors, out, c10::fromIntArrayRefKnownNonNegative(flattened(sent)));
}

}  // namespace gpucomm
