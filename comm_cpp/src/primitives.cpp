#include <c10/util/accumulate.h>
#include <gpucomm/primitives.h>

#include <algorithm>

#include "autograd/linear.h"
#include "below_autograd.h"
#include "checks.h"
#include "layout.h"
#include "ops.h"
#include "sparse.h"
#include "streams.h"

namespace gpucomm {
namespace {

void check_out(const Check& check, const at::Tensor& out, at::TensorList inputs) {
  check.tensor(out, {"out"});
  check.same_layout(out, {"out"}, std::ranges::all_of(inputs, &at::Tensor::is_sparse));
  check.no_gradient(inputs);
  check.no_gradient(out);
}

}  // namespace

Tensors broadcast(const at::Tensor& tensor, Devices requested) {
  const Check check("broadcast");
  check.tensor(tensor, {"tensor"});
  const auto devices = check.targets(requested, tensor);
  const bool tracked = autograd::is_tracked(tensor);
  Tensors out;
  if (const BelowAutograd below; tensor.is_sparse()) {
    out = sparse::broadcast(tensor, devices);
  } else {
    bool may_share = !tracked;
    out.reserve(devices.size());
    for (const auto device : devices) {
      const bool shares = device == tensor.device() && std::exchange(may_share, false);
      out.push_back(shares ? tensor : empty_like_on(tensor, device));
    }
    ops::broadcast_(tensor, out);
  }
  if (tracked) {
    autograd::record("Broadcast", tensor, out,
                     [source = tensor.device()](const Tensors& gradients) {
                       return Tensors{reduce_add(autograd::defined_among(gradients), source)};
                     });
  }
  return out;
}

void broadcast_out(const at::Tensor& tensor, at::TensorList out) {
  const Check check("broadcast");
  check.tensor(tensor, {"tensor"});
  check.out_list(out, tensor);
  if (!tensor.is_sparse()) {
    return ops::broadcast_(tensor, out);
  }
  check.all_alike(out, {"out"}, tensor, {"tensor"});
  const auto copies = broadcast(tensor, devices_of(out));
  for (size_t rank = 0; rank < out.size(); ++rank) {
    out[rank].copy_(copies[rank]);
  }
}

at::Tensor gather(at::TensorList tensors, int64_t dim, Destination destination) {
  const Check check("gather");
  dim = check.pieces(tensors, dim);
  const auto device = check.destination(destination, tensors[0]);
  const auto sizes = sizes_along(tensors, dim);
  at::DimVector shape(tensors[0].sizes());
  shape[dim] = c10::sum_integers(sizes);
  at::Tensor out;
  if (const BelowAutograd below; tensors[0].is_sparse()) {
    out = sparse::gather(tensors, dim, device);
  } else {
    out = allocate(shape, common_format(tensors), tensors[0].options().device(device));
    ops::gather_(tensors, out, dim);
  }
  if (autograd::is_tracked(tensors)) {
    autograd::record("Gather", tensors, out,
                     [sources = devices_of(tensors), sizes, dim](const Tensors& gradients) {
                       return scatter(gradients[0], sources, sizes, dim);
                     });
  }
  return out;
}

void gather_out(at::TensorList tensors, const at::Tensor& out, int64_t dim) {
  const Check check("gather");
  dim = check.pieces(tensors, dim);
  check_out(check, out, tensors);
  if (!out.is_sparse()) {
    return ops::gather_(tensors, out, dim);
  }
  check.pieces_of(tensors, {"tensors"}, out, {"out"}, dim);
  out.copy_(gather(tensors, dim, out.device()));
}

at::Tensor reduce_add(at::TensorList inputs, Destination destination) {
  const Check check("reduce_add");
  check.terms(inputs, {"inputs"});
  const auto device = check.destination(destination, inputs[0]);
  at::Tensor out;
  if (const BelowAutograd below; sparse::any(inputs)) {
    out = sparse::reduce_add(inputs, device);
  } else {
    out = empty_like_on(inputs[0], device);
    ops::reduce_add_(inputs, out);
  }
  if (autograd::is_tracked(inputs)) {
    autograd::record("ReduceAdd", inputs, out,
                     [sources = devices_of(inputs)](const Tensors& gradients) {
                       return broadcast(gradients[0], sources);
                     });
  }
  return out;
}

void reduce_add_out(at::TensorList inputs, const at::Tensor& out) {
  const Check check("reduce_add");
  check.terms(inputs, {"inputs"});
  check_out(check, out, inputs);
  if (!sparse::any(inputs)) {
    return ops::reduce_add_(inputs, out);
  }
  check.alike(out, {"out"}, inputs[0], {"inputs", 0});
  check.writable(out, {"out"});
  out.copy_(reduce_add(inputs, out.device()));
}

at::Device default_destination(at::TensorList inputs) {
  return std::ranges::any_of(inputs, &at::Tensor::is_cuda) ? current_gpu() : at::Device(at::kCPU);
}

}  // namespace gpucomm
