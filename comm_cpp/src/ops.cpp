#include "ops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "buckets.h"
#include "kernels.h"

namespace gpucomm::ops {
namespace {

template <typename Signature>
c10::TypedOperatorHandle<Signature> find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

void append_tensors(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isTensorList()) {
    std::ranges::move(value.toTensorVector(), std::back_inserter(tensors));
  }
}

// Gradients are recorded above the ops, by the public functions. A direct call must not lose one.
void refuse_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  Tensors tensors;
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    append_tensors(argument, tensors);
  }
  TORCH_CHECK(
      !at::GradMode::is_enabled() || std::ranges::none_of(tensors, &at::Tensor::requires_grad),
      op.schema().name(), " is not differentiable, but an argument requires grad");
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

// Lets autograd notice that a tensor it saved has been overwritten.
void bump_versions(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  Tensors written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].alias_info()) {
      append_tensors(torch::jit::peek(*stack, i, arguments.size()), written);
    }
  }
  {
    const BelowAutograd below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  for (const auto& tensor : written) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

template <auto kKernel>
void define(torch::Library& library, const char* name, const char* signature) {
  using c10::DispatchKey;
  using torch::CppFunction;
  library.def((std::string(name) + signature).c_str());
  for (const auto key : {DispatchKey::CPU, DispatchKey::CUDA}) {
    library.impl(name, key, TORCH_FN(kKernel));
  }
  library.impl(name, DispatchKey::Autograd, CppFunction::makeFromBoxedFunction<refuse_gradients>());
  library.impl(name, DispatchKey::ADInplaceOrView,
               CppFunction::makeFromBoxedFunction<bump_versions>());
  // The kernels resolve these views themselves: PyTorch's fallback cannot write to a list.
  for (const auto key : {DispatchKey::Conjugate, DispatchKey::Negative}) {
    library.impl(name, key, CppFunction::makeFallthrough());
  }
}

}  // namespace

TORCH_LIBRARY(gpucomm, library) {
  define<&kernels::broadcast_>(library, "broadcast_", "(Tensor tensor, Tensor(a!)[] out) -> ()");
  define<&kernels::scatter_>(library, "scatter_",
                             "(Tensor tensor, Tensor(a!)[] out, int dim) -> ()");
  define<&kernels::gather_>(library, "gather_",
                            "(Tensor[] tensors, Tensor(a!) out, int dim) -> ()");
  define<&kernels::reduce_add_>(library, "reduce_add_", "(Tensor[] inputs, Tensor(a!) out) -> ()");
  define<&kernels::all_reduce_>(library, "all_reduce_",
                                "(Tensor[] tensors, Tensor(a!)[] out, str op) -> ()");
  define<&kernels::all_gather_into_tensor_>(library, "all_gather_into_tensor_",
                                            "(Tensor[] tensors, Tensor(a!)[] out) -> ()");
  define<&kernels::reduce_scatter_>(library, "reduce_scatter_",
                                    "(Tensor[] tensors, Tensor(a!)[] out, str op) -> ()");
  define<&kernels::all_to_all_single_>(
      library, "all_to_all_single_",
      "(Tensor[] tensors, Tensor(a!)[] out, SymInt[]? split_sizes) -> ()");
  define<&kernels::broadcast_coalesced>(
      library, "broadcast_coalesced",
      "(Tensor[] tensors, Device[] devices, int buffer_size) -> Tensor[]");
  define<&kernels::reduce_add_coalesced>(
      library, "reduce_add_coalesced",
      "(Tensor[] inputs, int ranks, Device destination, int buffer_size) -> Tensor[]");
}

void broadcast_(const at::Tensor& tensor, at::TensorList out) {
  static const auto op = find<decltype(broadcast_)>("gpucomm::broadcast_");
  op.call(tensor, out);
}

void scatter_(const at::Tensor& tensor, at::TensorList out, int64_t dim) {
  static const auto op = find<decltype(scatter_)>("gpucomm::scatter_");
  op.call(tensor, out, dim);
}

void gather_(at::TensorList tensors, const at::Tensor& out, int64_t dim) {
  static const auto op = find<decltype(gather_)>("gpucomm::gather_");
  op.call(tensors, out, dim);
}

void reduce_add_(at::TensorList inputs, const at::Tensor& out) {
  static const auto op = find<decltype(reduce_add_)>("gpucomm::reduce_add_");
  op.call(inputs, out);
}

void all_reduce_(at::TensorList tensors, at::TensorList out, std::string_view reduction) {
  static const auto op = find<decltype(all_reduce_)>("gpucomm::all_reduce_");
  op.call(tensors, out, reduction);
}

void all_gather_into_tensor_(at::TensorList tensors, at::TensorList out) {
  static const auto op =
      find<decltype(all_gather_into_tensor_)>("gpucomm::all_gather_into_tensor_");
  op.call(tensors, out);
}

void reduce_scatter_(at::TensorList tensors, at::TensorList out, std::string_view reduction) {
  static const auto op = find<decltype(reduce_scatter_)>("gpucomm::reduce_scatter_");
  op.call(tensors, out, reduction);
}

void all_to_all_single_(at::TensorList tensors, at::TensorList out,
                        at::OptionalIntArrayRef split_sizes) {
  static const auto op = find<decltype(all_to_all_single_)>("gpucomm::all_to_all_single_");
  op.call(tensors, out, split_sizes);
}

Tensors broadcast_coalesced(at::TensorList tensors, std::vector<at::Device> devices,
                            int64_t buffer_size) {
  static const auto op = find<decltype(broadcast_coalesced)>("gpucomm::broadcast_coalesced");
  return op.call(tensors, std::move(devices), buffer_size);
}

Tensors reduce_add_coalesced(at::TensorList inputs, int64_t ranks, at::Device destination,
                             int64_t buffer_size) {
  static const auto op = find<decltype(reduce_add_coalesced)>("gpucomm::reduce_add_coalesced");
  return op.call(inputs, ranks, destination, buffer_size);
}

}  // namespace gpucomm::ops
