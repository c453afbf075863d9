#include "coalesced.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "autograd/gradient_route.h"
#include "autograd/linear.h"
#include "below_autograd.h"
#include "buckets.h"
#include "checks.h"
#include "ops.h"
#include "transports/health/health.h"

namespace gpucomm {
namespace {

// For a tensor that fits in no bucket. Only a subclass or an exotic layout knows how to copy
// itself.
Tensors broadcast_alone(const at::Tensor& tensor, Devices devices) {
  if (tensor.is_sparse()) {
    return broadcast(tensor, devices);
  }
  Tensors copies;
  for (const auto device : devices) {
    const auto source =
        transports::health::is_direct(tensor.device(), device) ? tensor : tensor.cpu();
    copies.push_back(
        source.to(device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true));
  }
  return copies;
}

// The gradient of each of the sums goes to every rank. Returns them rank by rank.
Tensors broadcast_gradients(const Tensors& gradients, Devices ranks, int64_t buffer_size) {
  const auto defined = autograd::defined_among(gradients);
  Tensors result;
  for (const auto& copies : broadcast_coalesced(defined, ranks, buffer_size)) {
    auto copy = copies.begin();
    for (const auto& gradient : gradients) {
      result.push_back(gradient.defined() ? *copy++ : at::Tensor());
    }
  }
  return result;
}

void check_terms_by_rank(const Check& check, at::ArrayRef<Tensors> inputs) {
  const Name name{"inputs"};
  check.that(!inputs.empty(), "inputs is empty, but must hold one list of tensors for each rank");
  for (size_t rank = 0; rank < inputs.size(); ++rank) {
    check.that(inputs[rank].size() == inputs[0].size(), name[rank], " has ", inputs[rank].size(),
               " tensors and inputs[0] has ", inputs[0].size(), ", but they must match");
    check.on_one_device(inputs[rank], name[rank]);
    for (size_t i = 0; i < inputs[0].size(); ++i) {
      check.alike(inputs[rank][i], name[rank][i], inputs[0][i], name[0][i]);
    }
  }
  for (size_t i = 0; i < inputs[0].size(); ++i) {
    check.reducible(inputs[0][i], name[0][i]);
  }
}

}  // namespace

std::vector<Tensors> broadcast_in_buckets(at::TensorList tensors, Devices devices,
                                          int64_t buffer_size, Sharing sharing) {
  std::vector<Tensors> result(devices.size(), Tensors(tensors.size()));
  if (tensors.empty()) {
    return result;
  }
  const at::AutoGradMode grad_mode(sharing == Sharing::kReplicas ? !c10::InferenceMode::is_enabled()
                                                                 : at::GradMode::is_enabled());
  const bool tracked = autograd::is_tracked(tensors);
  const bool may_share = sharing == Sharing::kReplicas || !tracked;
  const size_t owner = may_share ? std::ranges::find(devices, tensors[0].device()) - devices.begin()
                                 : devices.size();
  std::vector<size_t> other_ranks;
  std::vector<at::Device> others;
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    if (rank != owner) {
      other_ranks.push_back(rank);
      others.push_back(devices[rank]);
    }
  }

  Tensors packed;
  std::vector<size_t> positions;
  Tensors routed(tensors.size());  // those whose gradients come back in buckets
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = tensors[i];
    if (fits_in_bucket(tensor)) {
      packed.push_back(tensor);
      positions.push_back(i);
      if (tracked && tensor.requires_grad()) {
        routed[i] = tensor;
      }
    } else if (!others.empty()) {
      const auto copies = broadcast_alone(tensor, others);
      for (size_t other = 0; other < others.size(); ++other) {
        result[other_ranks[other]][i] = copies[other];
      }
    }
    if (owner < devices.size()) {
      result[owner][i] = tensor;
    }
  }
  if (!packed.empty() && !others.empty()) {
    const BelowAutograd below;
    auto copies = ops::broadcast_coalesced(packed, others, buffer_size);
    for (size_t i = 0; i < copies.size(); ++i) {
      result[other_ranks[i / packed.size()]][positions[i % packed.size()]] = std::move(copies[i]);
    }
  }
  for (auto& bucket : plan_buckets(routed, buffer_size)) {
    autograd::route_gradients(std::move(bucket), tensors, result);
  }
  return result;
}

std::vector<Tensors> broadcast_coalesced(at::TensorList tensors, Devices devices,
                                         int64_t buffer_size) {
  const Check check("broadcast_coalesced");
  check.on_one_device(tensors, {"tensors"});
  check.buffer_size(buffer_size);
  const auto targets = check.targets(devices, tensors.empty() ? at::Tensor() : tensors[0]);
  return broadcast_in_buckets(tensors, targets, buffer_size, Sharing::kUntracked);
}

Tensors reduce_add_coalesced(at::ArrayRef<Tensors> inputs, Destination destination,
                             int64_t buffer_size) {
  const Check check("reduce_add_coalesced");
  check_terms_by_rank(check, inputs);
  check.buffer_size(buffer_size);
  const auto device =
      check.destination(destination, inputs[0].empty() ? at::Tensor() : inputs[0][0]);

  Tensors totals(inputs[0].size());
  std::vector<size_t> positions;  // of the sums whose terms all fit in buckets
  for (size_t i = 0; i < totals.size(); ++i) {
    if (std::ranges::all_of(inputs, [&](const Tensors& rank) { return fits_in_bucket(rank[i]); })) {
      positions.push_back(i);
    } else {
      Tensors terms;
      for (const auto& rank : inputs) {
        terms.push_back(rank[i]);
      }
      totals[i] = reduce_add(terms, device);
    }
  }
  if (positions.empty()) {
    return totals;
  }
  Tensors packed;
  packed.reserve(inputs.size() * positions.size());
  std::vector<at::Device> ranks;
  for (const auto& rank : inputs) {
    ranks.push_back(rank[0].device());
    for (const size_t i : positions) {
      packed.push_back(rank[i]);
    }
  }
  Tensors sums;
  {
    const BelowAutograd below;
    sums = ops::reduce_add_coalesced(packed, std::ssize(inputs), device, buffer_size);
  }
  for (size_t j = 0; j < positions.size(); ++j) {
    totals[positions[j]] = sums[j];
  }
  if (autograd::is_tracked(packed)) {
    Tensors differentiable(sums.size());
    for (size_t i = 0; i < packed.size(); ++i) {
      if (packed[i].requires_grad()) {
        differentiable[i % sums.size()] = sums[i % sums.size()];
      }
    }
    autograd::record("ReduceAddCoalesced", packed, differentiable,
                     [ranks, buffer_size](const Tensors& gradients) {
                       return broadcast_gradients(gradients, ranks, buffer_size);
                     });
  }
  return totals;
}

}  // namespace gpucomm
