#include "ops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include <algorithm>

#include "below_autograd.h"
#include "kernels.h"

namespace gpucomm::ops {
namespace {

bool any_needs_gradient(at::TensorList tensors) {
  return std::ranges::any_of(tensors, &at::Tensor::requires_grad);
}

bool any_is_fake(at::TensorList tensors) {
  return std::ranges::any_of(tensors, [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Python);
  });
}

// An op that reads its first argument and writes its second. Its layers are unboxed, since boxing
// the lists would take a fifth of a small call's time.
template <auto kKernel>
class InPlaceOp;

template <typename In, typename Out, typename... Rest, void (*kKernel)(In, Out, Rest...)>
class InPlaceOp<kKernel> {
 public:
  static void define(torch::Library& library, const char* name, const char* arguments) {
    using c10::DispatchKey;
    library.def(c10::str(name, arguments, " -> ()").c_str(), {at::Tag::pt2_compliant_tag});
    for (const auto key : {DispatchKey::CPU, DispatchKey::CUDA}) {
      library.impl(name, key, TORCH_FN(kKernel));
    }
    library.impl(name, DispatchKey::Meta, TORCH_FN(check_only));
    library.impl(name, DispatchKey::Autograd, TORCH_FN(refuse_gradients));
    library.impl(name, DispatchKey::ADInplaceOrView, TORCH_FN(bump_versions));
    // The kernels resolve these views themselves: PyTorch's fallback cannot write to a list.
    for (const auto key : {DispatchKey::Conjugate, DispatchKey::Negative}) {
      library.impl(name, key, torch::CppFunction::makeFallthrough());
    }
    handle_ = c10::Dispatcher::singleton()
                  .findSchemaOrThrow(c10::str("gpucomm::", name).c_str(), "")
                  .template typed<void(In, Out, Rest...)>();
  }

  static void call(In in, Out out, Rest... rest) { handle_->call(in, out, rest...); }

 private:
  // A kernel stops after its checks if it gets meta tensors. The sizes of fake ones may be
  // symbolic, so they are checked when the compiled code runs.
  static void check_only(In in, Out out, Rest... rest) {
    if (!any_is_fake(in) && !any_is_fake(out)) {
      kKernel(in, out, rest...);
    }
  }

  // Gradients are recorded above these ops. A direct call must not lose one.
  static void refuse_gradients(c10::DispatchKeySet keys, In in, Out out, Rest... rest) {
    TORCH_CHECK(!at::GradMode::is_enabled() || !(any_needs_gradient(in) || any_needs_gradient(out)),
                handle_->schema().name(),
                " writes to out and is not differentiable, but an argument requires grad");
    handle_->redispatch(keys & c10::after_autograd_keyset, in, out, rest...);
  }

  // Lets autograd notice that a tensor it saved has been overwritten.
  static void bump_versions(c10::DispatchKeySet keys, In in, Out out, Rest... rest) {
    {
      const BelowAutograd below;
      handle_->redispatch(keys & c10::after_ADInplaceOrView_keyset, in, out, rest...);
    }
    for (const auto& tensor : at::TensorList(out)) {
      tensor.unsafeGetTensorImpl()->bump_version();
    }
  }

  static inline std::optional<c10::TypedOperatorHandle<void(In, Out, Rest...)>> handle_;
};

// An op may not return views of one buffer, so it copies them out. That is only worth its time
// when a dispatch mode is there to see the op.
template <typename Signature, typename... Arguments>
Tensors call_coalesced(const char* name, Signature* kernel, Arguments... arguments) {
  if (c10::impl::dispatch_mode_enabled()) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>().call(
        arguments...);
  }
  RECORD_FUNCTION(name, c10::ArrayRef<const c10::IValue>());
  return kernel(arguments...);
}

}  // namespace

TORCH_LIBRARY(gpucomm, library) {
  InPlaceOp<kernels::broadcast_>::define(library, "broadcast_",
                                         "(Tensor tensor, Tensor(a!)[] out)");
  InPlaceOp<kernels::scatter_>::define(library, "scatter_",
                                       "(Tensor tensor, Tensor(a!)[] out, int dim)");
  InPlaceOp<kernels::gather_>::define(library, "gather_",
                                      "(Tensor[] tensors, Tensor(a!) out, int dim)");
  InPlaceOp<kernels::reduce_add_>::define(library, "reduce_add_",
                                          "(Tensor[] inputs, Tensor(a!) out)");
  InPlaceOp<kernels::all_reduce_>::define(library, "all_reduce_",
                                          "(Tensor[] tensors, Tensor(a!)[] out, str op)");
  InPlaceOp<kernels::all_gather_into_tensor_>::define(library, "all_gather_into_tensor_",
                                                      "(Tensor[] tensors, Tensor(a!)[] out)");
  InPlaceOp<kernels::reduce_scatter_>::define(library, "reduce_scatter_",
                                              "(Tensor[] tensors, Tensor(a!)[] out, str op)");
  InPlaceOp<kernels::all_to_all_single_>::define(
      library, "all_to_all_single_", "(Tensor[] tensors, Tensor(a!)[] out, SymInt[]? split_sizes)");
}

void broadcast_(const at::Tensor& tensor, at::TensorList out) {
  InPlaceOp<kernels::broadcast_>::call(tensor, out);
}

void scatter_(const at::Tensor& tensor, at::TensorList out, int64_t dim) {
  InPlaceOp<kernels::scatter_>::call(tensor, out, dim);
}

void gather_(at::TensorList tensors, const at::Tensor& out, int64_t dim) {
  InPlaceOp<kernels::gather_>::call(tensors, out, dim);
}

void reduce_add_(at::TensorList inputs, const at::Tensor& out) {
  InPlaceOp<kernels::reduce_add_>::call(inputs, out);
}

void all_reduce_(at::TensorList tensors, at::TensorList out, std::string_view op) {
  InPlaceOp<kernels::all_reduce_>::call(tensors, out, op);
}

void all_gather_into_tensor_(at::TensorList tensors, at::TensorList out) {
  InPlaceOp<kernels::all_gather_into_tensor_>::call(tensors, out);
}

void reduce_scatter_(at::TensorList tensors, at::TensorList out, std::string_view op) {
  InPlaceOp<kernels::reduce_scatter_>::call(tensors, out, op);
}

void all_to_all_single_(at::TensorList tensors, at::TensorList out,
                        at::OptionalSymIntArrayRef split_sizes) {
  InPlaceOp<kernels::all_to_all_single_>::call(tensors, out, split_sizes);
}

Tensors broadcast_coalesced(at::TensorList tensors, std::vector<at::Device> devices,
                            int64_t buffer_size) {
  return call_coalesced("gpucomm::broadcast_coalesced", kernels::broadcast_coalesced, tensors,
                        devices, buffer_size);
}

Tensors reduce_add_coalesced(at::TensorList inputs, int64_t ranks, at::Device destination,
                             int64_t buffer_size) {
  return call_coalesced("gpucomm::reduce_add_coalesced", kernels::reduce_add_coalesced, inputs,
                        ranks, destination, buffer_size);
}

}  // namespace gpucomm::ops
