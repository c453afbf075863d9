#include "checks.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "layout.h"
#include "reduction.h"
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

at::Device Check::target(at::Device requested, Name name, const at::Tensor& source) const {
  const bool is_meta = source.defined() && source.is_meta();
  if (is_meta && (requested.is_meta() || requested.is_cuda())) {
    return at::kMeta;  // the GPU need not exist
  }
  const auto checked = device(requested, name);
  return is_meta ? at::kMeta : checked;
}

std::vector<at::Device> Check::targets(Devices requested, const at::Tensor& source) const {
  if (requested.empty() || !source.defined() || !source.is_meta()) {
    return devices(requested);
  }
  std::vector<at::Device> checked;
  for (size_t i = 0; i < requested.size(); ++i) {
    checked.push_back(target(requested[i], Name{"devices"}[i], source));
  }
  return checked;
}

at::Device Check::destination(Destination destination, const at::Tensor& source) const {
  return target(destination.value_or(at::kCPU), {"destination"}, source);
}

void Check::tensor(const at::Tensor& tensor, Name name) const {
  that(tensor.defined(), name, " is undefined, but must be a tensor");
  that(tensor.is_cpu() || tensor.is_cuda() || tensor.is_meta(), name, " is on ", tensor.device(),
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

bool Check::have_values(at::TensorList inputs, at::TensorList out) const {
  for (const auto tensors : {inputs, out}) {
    for (const auto& tensor : tensors) {
      that(tensor.is_meta() == inputs[0].is_meta(), "one tensor is on ", inputs[0].device(),
           " and another on ", tensor.device(), ", but all must be on meta, or none");
    }
  }
  return !inputs[0].is_meta();
}

int64_t Check::dim(int64_t dim, const at::Tensor& tensor, Name name) const {
  const int64_t dims = tensor.dim();
  that(dims > 0, name, " is 0-dimensional, but must have the dimension dim=", dim);
  TORCH_CHECK_INDEX(-dims <= dim && dim < dims, "gpucomm.", call_, ": dim is ", dim,
                    ", but must be from ", -dims, " to ", dims - 1, " as ", name, " has shape ",
                    tensor.sizes());
  return dim < 0 ? dim + dims : dim;
}

int64_t Check::pieces(at::TensorList pieces, int64_t along) const {
  const Name name{"tensors"};
  tensors(pieces, name);
  along = dim(along, pieces[0], name[0]);
  all_alike(pieces, name, pieces[0], name[0], along);
  for (size_t i = 0; i < pieces.size(); ++i) {
    same_layout(pieces[i], name[i], pieces[0].is_sparse());
  }
  sparse_dims_agree(pieces, name);
  return along;
}

void Check::terms(at::TensorList terms, Name name, Reduction op) const {
  tensors(terms, name);
  all_alike(terms, name, terms[0], name[0]);
  reducible(terms[0], name[0], op);
  sparse_dims_agree(terms, name);
}

void Check::split(at::IntArrayRef sizes, Name name, size_t ranks, const at::Tensor& whole,
                  Name whole_name, int64_t dim) const {
  that(sizes.size() == ranks, name, " is ", sizes, ", but must have one entry for each of the ",
       ranks, " devices");
  int64_t left = whole.size(dim);
  for (const int64_t size : sizes) {
    that(size >= 0, name, " is ", sizes, ", but no entry may be negative");
    left = left < size ? -1 : left - size;
  }
  that(left == 0, name, " is ", sizes, ", but must add up to ", whole.size(dim), ", the size of ",
       whole_name, " along dim ", dim);
}

void Check::alike(const at::Tensor& tensor, Name name, const at::Tensor& model, Name model_name,
                  std::optional<int64_t> free_dim) const {
  that(tensor.dtype() == model.dtype(), name, " has dtype ", DtypeOf{tensor}, " and ", model_name,
       " has ", DtypeOf{model}, ", but they must match");
  const auto shape = tensor.sizes();
  const auto model_shape = model.sizes();
  bool same = shape.size() == model_shape.size();
  for (int64_t dim = 0; same && dim < std::ssize(shape); ++dim) {
    same = dim == free_dim || shape[dim] == model_shape[dim];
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
  auto sizes = sizes_along(pieces, dim);
  const int64_t total = c10::sum_integers(sizes);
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

void Check::reducible(const at::Tensor& tensor, Name name, Reduction op) const {
  const auto dtype = tensor.scalar_type();
  const bool is_number = at::isIntegralType(dtype, /*includeBool=*/true) ||
                         at::isFloatingType(dtype) || at::isComplexType(dtype);
  that(is_number && dtype != at::kFloat4_e2m1fn_x2, name, " has dtype ", DtypeOf{tensor},
       ", which can be sent but not summed");
  that(op != Reduction::kMean || !at::isIntegralType(dtype, /*includeBool=*/true), name,
       " has dtype ", DtypeOf{tensor}, ", but op 'mean' needs a floating or complex one");
  that((op != Reduction::kMin && op != Reduction::kMax) || !at::isComplexType(dtype), name,
       " has dtype ", DtypeOf{tensor}, ", but op '", name_of(op), "' needs a real one");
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
  that(out.is_sparse() || input.is_sparse() || !may_share_memory(out, input) ||
           overlap_of(out, input) != Overlap::kCertain,
       name, " overlaps ", input_name, " in memory, but must be apart from it");
}

void Check::no_gradient(at::TensorList tensors) const {
  for (const auto& tensor : tensors) {
    that(!tensor.requires_grad() || !at::GradMode::is_enabled(),
         "a tensor requires grad, but a call with out= is not differentiable; drop out=, or "
         "call it under torch.no_grad()");
  }
}

void Check::out_list(at::TensorList out, at::TensorList inputs) const {
  tensors(out, {"out"});
  const bool sparse = std::ranges::all_of(inputs, &at::Tensor::is_sparse);
  for (size_t i = 0; i < out.size(); ++i) {
    same_layout(out[i], Name{"out"}[i], sparse);
  }
  no_gradient(inputs);
  no_gradient(out);
}

void Check::one_for_each_rank(at::TensorList out, at::TensorList tensors) const {
  that(out.size() == tensors.size(), "out has ", out.size(),
       " tensors, but must have one for each of the ", tensors.size(), " ranks");
  for (size_t rank = 0; rank < out.size(); ++rank) {
    that(out[rank].device() == tensors[rank].device(), Name{"out"}[rank], " is on ",
         out[rank].device(), ", but must be on its rank's device, ", tensors[rank].device());
  }
}

void Check::buffer_size(int64_t bytes) const {
  that(bytes >= 0, "buffer_size is ", bytes, ", but must be a number of bytes, 0 or more");
}

}  // namespace gpucomm
