#include "kernels.h"

#include <ATen/ops/empty.h>

#include "buckets.h"
#include "checks.h"
#include "layout.h"
#include "streams.h"
#include "transports/transport.h"

namespace gpucomm::kernels {
namespace {

void hold(at::TensorList tensors) { std::ranges::for_each(tensors, hold_for_current_stream); }

// Whether one of `out` may write an input's memory, other than element for element. The checks
// refuse an overlap that is certain; one between strided views is too costly to decide.
bool may_be_overwritten(const at::Tensor& input, at::TensorList out) {
  return std::ranges::any_of(out, [&](const at::Tensor& target) {
    return target.is_alias_of(input) && !is_same_view(target, input) &&
           !(target.is_non_overlapping_and_dense() && input.is_non_overlapping_and_dense());
  });
}

at::Tensor safe_from(const at::Tensor& input, at::TensorList out) {
  return may_be_overwritten(input, out) ? input.clone() : input;
}

void finish(at::ArrayRef<Landing> landings) { std::ranges::for_each(landings, &Landing::finish); }

// Copies each of `sources` to the target of the same position.
void move(at::TensorList sources, at::TensorList targets) {
  std::vector<transports::Transfer> transfers;
  std::vector<Landing> landings;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].numel() == 0 || is_same_view(sources[i], targets[i])) {
      continue;
    }
    auto target = targets[i];
    if (target.is_conj() || target.is_neg()) {
      target = landings.emplace_back(target, dense_strides(target)).buffer();
    }
    transfers.push_back({safe_from(sources[i], targets).resolve_conj().resolve_neg(), target});
  }
  transports::move(transfers);
  finish(landings);
}

// Types that NCCL cannot add are summed in a wider one, and rounded once.
at::ScalarType accumulation_type(at::ScalarType dtype) {
  if (at::isFloat8Type(dtype)) {
    return at::kFloat;
  }
  return dtype == at::kShort || dtype == at::kUInt16 ? at::kInt : dtype;
}

// A basic type whose addition gives the same bits.
at::ScalarType addition_type(at::ScalarType dtype) {
  if (dtype == at::kUInt32) {
    return at::kInt;
  }
  return dtype == at::kUInt64 ? at::kLong : c10::toRealValueType(dtype);
}

// Calls `add` with flat inputs and flat outputs of one basic type and one order of elements.
template <typename Add>
void sum(at::TensorList inputs, at::TensorList out, Add add) {
  if (out[0].numel() == 0) {
    return;
  }
  hold(inputs);
  hold(out);
  const auto strides = dense_strides(inputs[0]);
  const auto wide = accumulation_type(out[0].scalar_type());
  Tensors terms;
  for (const auto& input : inputs) {
    terms.push_back(
        as_flat(stored_as(safe_from(input, out).to(wide), strides), addition_type(wide)));
  }
  Tensors totals;
  std::vector<Landing> landings;
  for (const auto& target : out) {
    const auto& buffer = landings.emplace_back(target, strides, wide).buffer();
    totals.push_back(as_flat(buffer, addition_type(wide)));
  }
  add(terms, totals);
  finish(landings);
}

void check_apart_or_same(const Check& check, const at::Tensor& out, Name name,
                         const at::Tensor& input, Name input_name) {
  if (out.is_alias_of(input) && !is_same_view(out, input)) {
    check.apart(out, name, input, input_name);
  }
}

// A piece may be its own part of the whole, in which case it is not copied.
Tensors checked_parts(const Check& check, const at::Tensor& whole, Name whole_name,
                      at::TensorList pieces, Name name, int64_t dim) {
  dim = check.dim(dim, whole, whole_name);
  auto parts = whole.split_with_sizes(check.pieces_of(pieces, name, whole, whole_name, dim), dim);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (!is_same_view(pieces[i], parts[i])) {
      check.apart(pieces[i], name[i], whole, whole_name);
    }
  }
  return parts;
}

}  // namespace

void broadcast_(const at::Tensor& tensor, at::TensorList out) {
  const Check check("broadcast");
  check.all_alike(out, {"out"}, tensor, {"tensor"});
  check.all_writable(out, {"out"}, tensor);
  for (size_t i = 0; i < out.size(); ++i) {
    check_apart_or_same(check, out[i], Name{"out"}[i], tensor, {"tensor"});
  }
  if (tensor.numel() == 0) {
    return;
  }
  hold(tensor);
  hold(out);
  const auto strides = dense_strides(tensor);
  const auto source = as_flat(stored_as(safe_from(tensor, out), strides));
  Tensors targets;
  std::vector<Landing> landings;
  for (const auto& target : out) {
    if (!is_same_view(target, tensor)) {
      targets.push_back(as_flat(landings.emplace_back(target, strides).buffer()));
    }
  }
  transports::broadcast(source, targets);
  finish(landings);
}

void scatter_(const at::Tensor& tensor, at::TensorList out, int64_t dim) {
  const Check check("scatter");
  const auto parts = checked_parts(check, tensor, {"tensor"}, out, {"out"}, dim);
  check.all_writable(out, {"out"}, parts);
  hold(tensor);
  hold(out);
  move(parts, out);
}

void gather_(at::TensorList tensors, const at::Tensor& out, int64_t dim) {
  const Check check("gather");
  const auto parts = checked_parts(check, out, {"out"}, tensors, {"tensors"}, dim);
  check.writable(out, {"out"});
  hold(tensors);
  hold(out);
  move(tensors, parts);
}

void reduce_add_(at::TensorList inputs, const at::Tensor& out) {
  const Check check("reduce_add");
  check.tensors(inputs, {"inputs"});
  check.all_alike(inputs, {"inputs"}, out, {"out"});
  check.summable(out, {"inputs", 0});
  check.writable(out, {"out"});
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_apart_or_same(check, out, {"out"}, inputs[i], Name{"inputs"}[i]);
  }
  sum(inputs, out, [](const Tensors& terms, const Tensors& totals) {
    transports::reduce_add(terms, totals[0]);
  });
}

void all_reduce_(at::TensorList tensors, at::TensorList out) {
  const Check check("all_reduce");
  check.tensors(tensors, {"tensors"});
  check.that(devices_of(out) == devices_of(tensors), "out must be on the devices of tensors");
  check.all_alike(tensors, {"tensors"}, tensors[0], {"tensors", 0});
  check.all_alike(out, {"out"}, tensors[0], {"tensors", 0});
  check.summable(tensors[0], {"tensors", 0});
  check.all_writable(out, {"out"});
  sum(tensors, out, transports::all_reduce);
}

Tensors broadcast_coalesced(at::TensorList tensors, std::vector<at::Device> devices,
                            int64_t buffer_size) {
  Check("broadcast_coalesced").on_one_device(tensors, {"tensors"});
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
  const Check check("reduce_add_coalesced");
  check.that(ranks > 0 && inputs.size() % ranks == 0, "ranks is ", ranks, ", but must divide the ",
             inputs.size(), " inputs");
  const size_t count = inputs.size() / ranks;
  for (size_t i = count; i < inputs.size(); ++i) {
    check.alike(inputs[i], Name{"inputs"}[i], inputs[i % count], Name{"inputs"}[i % count]);
  }
  hold(inputs);
  Tensors totals(count);
  for (const auto& bucket : plan_buckets(inputs.slice(0, count), buffer_size)) {
    Tensors flats;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      flats.push_back(bucket.flatten(bucket.select(inputs.slice(rank * count, count))));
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
