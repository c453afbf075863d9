#include "checks.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "layout.h"
#include "streams.h"

namespace gpucomm {
namespace {

// Formats only if the check fails.
struct DtypeOf {
  const at::Tensor& tensor;
};
std::ostream& operator<<(std::ostream& stream, const DtypeOf& of) {
  return stream << "torch." << c10::getDtypeNames(of.tensor.scalar_type()).first;
}

}  // namespace

Name Name::operator[](size_t i) const {
  const auto position = static_cast<int64_t>(i);
  return index < 0 ? Name{argument, position} : Name{argument, index, position};
}

std::ostream& operator<<(std::ostream& stream, const Name& name) {
  stream << name.argument;
  for (const int64_t index : {name.index, name.inner_index}) {
    if (index >= 0) {
      stream << '[' << index << ']';
    }
  }
  return stream;
}

at::Device Check::device(at::Device device, Name name) const {
  if (device.is_cpu()) {
    return at::kCPU;
  }
  that(device.is_cuda(), name, " is ", device, ", but only cpu and cuda devices are supported");
  const int count = gpu_count();
  that(count > 0 && device.index() < count, name, " is ", device, ", but this process sees ", count,
       count == 1 ? " GPU" : " GPUs");
  return device.has_index() ? device : current_gpu();
}

std::vector<at::Device> Check::devices(Devices devices, Name name) const {
  that(!devices.empty(), name, " is empty, but must name at least one device");
  std::vector<at::Device> checked;
  checked.reserve(devices.size());
  for (size_t i = 0; i < devices.size(); ++i) {
    checked.push_back(device(devices[i], name[i]));
  }
  return checked;
}

at::Device Check::destination(Destination destination) const {
  return device(destination.value_or(at::kCPU), {"destination"});
}

void Check::tensor(const at::Tensor& tensor, Name name) const {
  that(tensor.defined(), name, " is undefined, but must be a tensor");
  that(tensor.is_cpu() || tensor.is_cuda(), name, " is on ", tensor.device(),
       ", but only cpu and cuda devices are supported");
  that(tensor.layout() == at::kStrided || tensor.is_sparse(), name, " has layout ", tensor.layout(),
       ", but only strided and sparse COO tensors are supported");
  that(!tensor.is_nested() && !tensor.is_quantized(), name, " is a ",
       tensor.is_nested() ? "nested" : "quantized", " tensor, which is not supported");
  that(!tensor._fw_grad(/*level=*/0).defined(), name,
       " has a tangent, but forward-mode differentiation is not supported");
}

void Check::tensors(at::TensorList tensors, Name name) const {
  that(!tensors.empty(), name, " is empty, but must hold at least one tensor");
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensor(tensors[i], name[i]);
  }
}

void Check::on_one_device(at::TensorList tensors, Name name) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensor(tensors[i], name[i]);
    that(tensors[i].device() == tensors[0].device(), name[i], " is on ", tensors[i].device(),
         " and ", name[0], " on ", tensors[0].device(), ", but they must share a device");
  }
}

int64_t Check::dim(int64_t dim, const at::Tensor& tensor, Name name) const {
  const int64_t dims = tensor.dim();
  that(dims > 0, name, " is 0-dimensional, but must have the dimension dim=", dim);
  TORCH_CHECK_INDEX(-dims <= dim && dim < dims, "gpucomm.", call_, ": dim is ", dim,
                    ", but must be from ", -dims, " to ", dims - 1, " as ", name, " has shape ",
                    tensor.sizes());
  return dim < 0 ? dim + dims : dim;
}

void Check::alike(const at::Tensor& tensor, Name name, const at::Tensor& model, Name model_name,
                  std::optional<int64_t> free_dim) const {
  that(tensor.dtype() == model.dtype(), name, " has dtype ", DtypeOf{tensor}, " and ", model_name,
       " has ", DtypeOf{model}, ", but they must match");
  bool same = tensor.dim() == model.dim();
  for (int64_t dim = 0; same && dim < model.dim(); ++dim) {
    same = dim == free_dim || tensor.size(dim) == model.size(dim);
  }
  if (!same) {
    that(false, name, " has shape ", tensor.sizes(), " and ", model_name, " has ", model.sizes(),
         ", but they must match", free_dim ? c10::str(" apart from dim ", *free_dim) : "");
  }
}

void Check::all_alike(at::TensorList tensors, Name name, const at::Tensor& model, Name model_name,
                      std::optional<int64_t> free_dim) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    alike(tensors[i], name[i], model, model_name, free_dim);
  }
}

std::vector<int64_t> Check::pieces_of(at::TensorList pieces, Name name, const at::Tensor& whole,
                                      Name whole_name, int64_t dim) const {
  all_alike(pieces, name, whole, whole_name, dim);
  std::vector<int64_t> sizes;
  int64_t total = 0;
  for (const auto& piece : pieces) {
    total += sizes.emplace_back(piece.size(dim));
  }
  that(total == whole.size(dim), "the tensors of ", name, " have sizes ", at::IntArrayRef(sizes),
       " along dim ", dim, ", but must add up to the size of ", whole_name, ", ", whole.size(dim));
  return sizes;
}

void Check::sparse_dims_agree(at::TensorList tensors, Name name) const {
  const size_t first = std::ranges::find_if(tensors, &at::Tensor::is_sparse) - tensors.begin();
  for (size_t i = first + 1; i < tensors.size(); ++i) {
    if (tensors[i].is_sparse()) {
      that(tensors[i].sparse_dim() == tensors[first].sparse_dim(), name[i], " has ",
           tensors[i].sparse_dim(), " sparse dimensions and ", name[first], " has ",
           tensors[first].sparse_dim(), ", but they must match");
    }
  }
}

void Check::summable(const at::Tensor& tensor, Name name) const {
  const auto dtype = tensor.scalar_type();
  const bool is_number = at::isIntegralType(dtype, /*includeBool=*/true) ||
                         at::isFloatingType(dtype) || at::isComplexType(dtype);
  that(is_number && dtype != at::kFloat4_e2m1fn_x2, name, " has dtype ", DtypeOf{tensor},
       ", which can be sent but not summed");
}

void Check::same_layout(const at::Tensor& tensor, Name name, bool sparse) const {
  that(tensor.is_sparse() == sparse, name, " is ", sparse ? "dense" : "sparse", ", but must be ",
       sparse ? "sparse" : "dense", " to match the other tensors");
}

void Check::writable(const at::Tensor& out, Name name) const {
  that(out.is_sparse() || at::has_internal_overlap(out) != at::MemOverlap::Yes, name,
       " is an expanded view, but each of its elements must have memory of its own");
  that(!out.is_inference() || c10::InferenceMode::is_enabled(), name,
       " is an inference tensor, which can only be written in inference mode");
}

void Check::all_writable(at::TensorList out, Name name, at::TensorList sources) const {
  for (size_t i = 0; i < out.size(); ++i) {
    if (!sources.empty() && is_same_view(out[i], sources[i % sources.size()])) {
      continue;
    }
    writable(out[i], name[i]);
    for (size_t earlier = 0; earlier < i; ++earlier) {
      apart(out[i], name[i], out[earlier], name[earlier]);
    }
  }
}

void Check::apart(const at::Tensor& out, Name name, const at::Tensor& input,
                  Name input_name) const {
  if (out.is_sparse() || input.is_sparse() || !out.is_alias_of(input)) {
    return;
  }
  const auto overlap = at::get_overlap_status(out, input);
  that(overlap == at::MemOverlapStatus::No || overlap == at::MemOverlapStatus::TooHard ||
           out.numel() == 0,
       name, " overlaps ", input_name, " in memory, but must be apart from it");
}

void Check::no_gradient(at::TensorList tensors) const {
  for (const auto& tensor : tensors) {
    that(!tensor.requires_grad() || !at::GradMode::is_enabled(),
         "a tensor requires grad, but a call with out= is not differentiable; drop out=, or "
         "call it under torch.no_grad()");
  }
}

void Check::out_list(at::TensorList out, const at::Tensor& input) const {
  tensors(out, {"out"});
  for (size_t i = 0; i < out.size(); ++i) {
    same_layout(out[i], Name{"out"}[i], input.is_sparse());
  }
  no_gradient(input);
  no_gradient(out);
}

void Check::buffer_size(int64_t bytes) const {
  that(bytes >= 0, "buffer_size is ", bytes, ", but must be a number of bytes, 0 or more");
}

std::vector<at::Device> devices_of(at::TensorList tensors) {
  std::vector<at::Device> devices;
  devices.reserve(tensors.size());
  for (const auto& tensor : tensors) {
    devices.push_back(tensor.device());
  }
  return devices;
}

}  // namespace gpucomm
