#include <algorithm>
#include <numeric>

#include "checks.h"
#include "kernels.h"
#include "layout.h"
#include "reduction.h"
#include "splits.h"
#include "transports/transport.h"

namespace gpucomm::kernels {
namespace {

// Whether `piece` is the rows of `whole` that `rank` has when they are split into `sizes`.
bool is_own_piece(const at::Tensor& piece, const at::Tensor& whole, at::IntArrayRef sizes,
                  size_t rank) {
  if (!may_share_memory(piece, whole)) {
    return false;
  }
  const int64_t start = std::accumulate(sizes.begin(), sizes.begin() + rank, int64_t{0});
  return is_same_view(piece, whole.narrow(0, start, sizes[rank]));
}

// A rank may work in place, on its own input. No other output may overlap an input.
template <typename InPlace>
void check_overlaps(const Check& check, at::TensorList tensors, at::TensorList out,
                    InPlace is_in_place) {
  check.all_writable(out, {"out"});
  for (size_t rank = 0; rank < out.size(); ++rank) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (may_share_memory(out[rank], tensors[i]) &&
          !(is_in_place(rank) && is_same_view(tensors[i], tensors[rank]))) {
        check.apart(out[rank], Name{"out"}[rank], tensors[i], Name{"tensors"}[i]);
      }
    }
  }
}

// Dense forms of tensors whose rows are only moved, in which every run of rows is contiguous.
struct DenseRows {
  DenseRows(at::TensorList tensors, at::TensorList out) {
    const auto strides = strides_by_rows(out[0]);
    row_numel = strides[0];
    sources.reserve(out.size());
    targets.reserve(out.size());
    for (size_t rank = 0; rank < out.size(); ++rank) {
      sources.push_back(stored_as(safe_from(tensors[rank], out), strides));
      targets.push_back(landings.add(out[rank], strides));
    }
  }

  int64_t row_numel;
  Tensors sources;
  Tensors targets;
  Landings landings;
};

}  // namespace

void all_reduce_(at::TensorList tensors, at::TensorList out, std::string_view op_name) {
  const Check check("all_reduce");
  const auto op = reduction_named(op_name);
  check.terms(tensors, {"tensors"}, op);
  check.one_for_each_rank(out, tensors);
  check.all_alike(out, {"out"}, tensors[0], {"tensors", 0});
  check_overlaps(check, tensors, out,
                 [&](size_t rank) { return is_same_view(out[rank], tensors[rank]); });
  if (!begin(check, tensors, out)) {
    return;
  }
  const DenseReduction dense(tensors, out, op, dense_strides(tensors[0]));
  transports::all_reduce(dense.terms, dense.totals, dense.op);
  dense.finish();
}

void all_gather_into_tensor_(at::TensorList tensors, at::TensorList out) {
  const Check check("all_gather_into_tensor");
  check.pieces(tensors, 0);
  check.one_for_each_rank(out, tensors);
  const auto sizes = check.pieces_of(tensors, {"tensors"}, out[0], {"out", 0}, 0);
  check.all_alike(out, {"out"}, out[0], {"out", 0});
  check_overlaps(check, tensors, out,
                 [&](size_t rank) { return is_own_piece(tensors[rank], out[rank], sizes, rank); });
  if (!begin(check, tensors, out)) {
    return;
  }
  const DenseRows dense(tensors, out);
  transports::all_gather(dense.sources, dense.targets);
  dense.landings.finish();
}

void reduce_scatter_(at::TensorList tensors, at::TensorList out, std::string_view op_name) {
  const Check check("reduce_scatter");
  const auto op = reduction_named(op_name);
  check.terms(tensors, {"tensors"}, op);
  check.dim(0, tensors[0], {"tensors", 0});
  check.one_for_each_rank(out, tensors);
  const auto sizes = check.pieces_of(out, {"out"}, tensors[0], {"tensors", 0}, 0);
  check_overlaps(check, tensors, out,
                 [&](size_t rank) { return is_own_piece(out[rank], tensors[rank], sizes, rank); });
  if (!begin(check, tensors, out)) {
    return;
  }
  const DenseReduction dense(tensors, out, op, strides_by_rows(tensors[0]));
  transports::reduce_scatter(dense.terms, dense.totals, dense.op);
  dense.finish();
}

void all_to_all_single_(at::TensorList tensors, at::TensorList out,
                        at::OptionalSymIntArrayRef split_sizes) {
  const Check check("all_to_all_single");
  check.pieces(tensors, 0);
  auto splits = checked_splits(
      check, tensors,
      split_sizes ? unflattened(C10_AS_INTARRAYREF_SLOW(*split_sizes), tensors.size())
                  : std::nullopt);
  check.one_for_each_rank(out, tensors);
  check.all_alike(out, {"out"}, tensors[0], {"tensors", 0}, 0);
  for (size_t rank = 0; rank < out.size(); ++rank) {
    int64_t rows = 0;
    for (const auto& sent : splits) {
      rows += sent[rank];
    }
    check.that(out[rank].size(0) == rows, Name{"out"}[rank], " has ", out[rank].size(0),
               " rows, but must have the ", rows, " that its rank receives");
  }
  check_overlaps(check, tensors, out,
                 [&](size_t rank) { return is_same_view(out[rank], tensors[rank]); });
  if (!begin(check, tensors, out)) {
    return;
  }
  DenseRows dense(tensors, out);
  for (size_t rank = 0; rank < out.size(); ++rank) {
    const auto is_source = [&](const at::Tensor& target) {
      return is_same_view(target, dense.sources[rank]);
    };
    if (std::ranges::any_of(dense.targets, is_source)) {
      dense.sources[rank] = dense.sources[rank].clone();  // rows arrive before others have left
    }
    for (auto& size : splits[rank]) {
      size *= dense.row_numel;
    }
  }
  transports::all_to_all(dense.sources, dense.targets, splits);
  dense.landings.finish();
}

}  // namespace gpucomm::kernels
