// Gives every ATen CUDA kernel a host implementation. Allocation, views and copy_ keep PyTorch's
// own CUDA code, so its caching allocator is the real one.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "kernels/copy.h"
#include "kernels/run_on_host.h"
#include "kernels/traits.h"

namespace cudasim::kernels {
namespace {

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void replace_kernels(torch::Library& library, const c10::OperatorHandle& op) {
  const auto replace = [&](c10::DispatchKey key) {
    library.impl(c10::toString(op.operator_name()).c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&run_on_host>()));
  };
  const std::string_view name = short_name(op.schema());
  const bool launches_kernel =
      op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) && !launches_no_kernel(name);
  if (launches_kernel || chooses_cuda_backend(op.schema())) {
    replace(c10::DispatchKey::CUDA);
  }
  if (op.hasKernelForDispatchKey(c10::DispatchKey::SparseCUDA) && has_sparse_kernel(name)) {
    replace(c10::DispatchKey::SparseCUDA);
  }
}

}  // namespace

extern "C" void cudasim_install_kernels() {
  IgnoreWarnings ignore;  // overriding a kernel warns
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  // Never destroyed, since that would undo its registrations.
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::")) {
      replace_kernels(*library, *op);
    }
  }
  library->impl("copy_", torch::dispatch(c10::DispatchKey::CUDA, TORCH_FN(copy_)));
}

}  // namespace cudasim::kernels
