#include "kernels.h"

#include <algorithm>

#include "buckets.h"
#include "checks.h"
#include "layout.h"
#include "reduction.h"
#include "streams.h"
#include "transports/transport.h"

namespace gpucomm::kernels {
namespace {

void hold(at::TensorList tensors) { std::ranges::for_each(tensors, hold_for_current_stream); }

// Copies each of `sources` to the target of the same position.
void move(at::TensorList sources, at::TensorList targets) {
  std::vector<transports::Transfer> transfers;
  transfers.reserve(sources.size());
  Tensors written;  // a piece that is in place already threatens no other
  written.reserve(targets.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].numel() > 0 && !is_same_view(sources[i], targets[i])) {
      transfers.push_back({sources[i], written.emplace_back(targets[i])});
    }
  }
  Landings landings;
  for (auto& [source, target] : transfers) {
    if (target.is_conj() || target.is_neg()) {
      target = landings.add(target, dense_strides(target));
    }
    source = safe_from(source, written);
    if (source.is_conj() || source.is_neg()) {
      source = source.resolve_conj().resolve_neg();
    }
  }
  transports::move(transfers);
  landings.finish();
}

void check_apart_or_same(const Check& check, const at::Tensor& out, Name name,
                         const at::Tensor& input, Name input_name) {
  if (!is_same_view(out, input)) {
    check.apart(out, name, input, input_name);
  }
}

// A piece may be its own part of the whole, in which case it is not copied.
Tensors checked_parts(const Check& check, const at::Tensor& whole, Name whole_name,
                      at::TensorList pieces, Name name, int64_t dim) {
  dim = check.dim(dim, whole, whole_name);
  auto parts = split_along(whole, check.pieces_of(pieces, name, whole, whole_name, dim), dim);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (!is_same_view(pieces[i], parts[i])) {
      check.apart(pieces[i], name[i], whole, whole_name);
    }
  }
  return parts;
}

}  // namespace

bool begin(const Check& check, at::TensorList inputs, at::TensorList out) {
  const auto is_empty = [](const at::Tensor& tensor) { return tensor.numel() == 0; };
  if (!check.have_values(inputs, out) || std::ranges::all_of(out, is_empty)) {
    return false;
  }
  hold(inputs);
  hold(out);
  return true;
}

void broadcast_(const at::Tensor& tensor, at::TensorList out) {
  const Check check("broadcast");
  check.all_alike(out, {"out"}, tensor, {"tensor"});
  check.all_writable(out, {"out"}, tensor);
  for (size_t i = 0; i < out.size(); ++i) {
    check_apart_or_same(check, out[i], Name{"out"}[i], tensor, {"tensor"});
  }
  if (!begin(check, tensor, out)) {
    return;
  }
  const auto strides = dense_strides(tensor);
  const auto source = stored_as(safe_from(tensor, out), strides);
  Tensors targets;
  targets.reserve(out.size());
  Landings landings;
  for (const auto& target : out) {
    if (!is_same_view(target, tensor)) {
      targets.push_back(landings.add(target, strides));
    }
  }
  transports::broadcast(source, targets);
  landings.finish();
}

void scatter_(const at::Tensor& tensor, at::TensorList out, int64_t dim) {
  const Check check("scatter");
  const auto parts = checked_parts(check, tensor, {"tensor"}, out, {"out"}, dim);
  check.all_writable(out, {"out"}, parts);
  if (begin(check, tensor, out)) {
    move(parts, out);
  }
}

void gather_(at::TensorList tensors, const at::Tensor& out, int64_t dim) {
  const Check check("gather");
  check.tensors(tensors, {"tensors"});
  const auto parts = checked_parts(check, out, {"out"}, tensors, {"tensors"}, dim);
  check.writable(out, {"out"});
  if (begin(check, tensors, out)) {
    move(tensors, parts);
  }
}

void reduce_add_(at::TensorList inputs, const at::Tensor& out) {
  const Check check("reduce_add");
  check.tensors(inputs, {"inputs"});
  check.all_alike(inputs, {"inputs"}, out, {"out"});
  check.reducible(out, {"inputs", 0});
  check.writable(out, {"out"});
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_apart_or_same(check, out, {"out"}, inputs[i], Name{"inputs"}[i]);
  }
  if (!begin(check, inputs, out)) {
    return;
  }
  const DenseReduction dense(inputs, out, Reduction::kSum, dense_strides(inputs[0]));
  transports::reduce(dense.terms, dense.totals[0], dense.op);
  dense.finish();
}

Tensors broadcast_coalesced(at::TensorList tensors, std::vector<at::Device> devices,
                            int64_t buffer_size) {
  hold(tensors);
  Tensors copies(devices.size() * tensors.size());
  for (const auto& bucket : plan_buckets(tensors, buffer_size)) {
    const auto source = bucket.flatten(bucket.select(tensors));
    Tensors flats;
    for (const auto device : devices) {
      flats.push_back(empty_like_on(source, device));
    }
    if (bucket.numel > 0) {
      transports::broadcast(source, flats);
    }
    for (size_t rank = 0; rank < flats.size(); ++rank) {
      for (const auto& slot : bucket.slots) {
        copies[rank * tensors.size() + slot.index] = slot.view_in(flats[rank]);
      }
    }
  }
  return copies;
}

Tensors reduce_add_coalesced(at::TensorList inputs, int64_t ranks, at::Device destination,
                             int64_t buffer_size) {
  const size_t count = inputs.size() / ranks;
  Tensors totals(count);
  for (const auto& bucket : plan_tight_buckets(inputs.slice(0, count), buffer_size)) {
    Tensors flats;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const auto terms = bucket.select(inputs.slice(rank * count, count));
      hold(terms);
      flats.push_back(bucket.flatten(terms));
    }
    const auto total = empty_like_on(flats[0], destination);
    reduce_add_(flats, total);
    for (const auto& slot : bucket.slots) {
      totals[slot.index] = slot.view_in(total);
    }
  }
  return totals;
}

}  // namespace gpucomm::kernels
