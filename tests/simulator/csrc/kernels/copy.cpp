#include "kernels/copy.h"

#include <ATen/ops/copy_native.h>
#include <c10/util/ScopeExit.h>

#include <utility>

#include "kernels/tensors.h"
#include "machine/kernel.h"
#include "machine/machine.h"

namespace cudasim::kernels {
namespace {

bool needs_runtime_compilation(const at::Tensor& self, const at::Tensor& source) {
  return (self.is_complex() && self.is_neg() != source.is_neg()) ||
         (self.scalar_type() == at::kComplexHalf && self.is_conj() != source.is_conj());
}

void run_copy_kernel(void* stream, const at::Tensor& self, const at::Tensor& source) {
  Kernel kernel{.name = "aten::copy_"};
  add_spans(source, kernel.reads);
  add_spans(self, kernel.writes);
  const bool is_lost =
      LockedMachine()->suffers(Fault::kPeerZeros, source.get_device(), self.get_device());
  const auto compute = [to = host_alias(self), from = host_alias(source), is_lost] {
    const HostDispatchGuard on_host;
    to.copy_(from);
    if (is_lost) {
      to.zero_();
    }
  };
  prepare_writes(stream, kernel.writes);
  compute();
  note_kernel(stream, kernel, compute);
}

}  // namespace

at::Tensor& copy_(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!needs_runtime_compilation(self, source),
                              "cudasim: this copy needs a kernel compiled at run time");
  // Copies nest when PyTorch goes through a temporary.
  auto outer_kernel =
      std::exchange(pending_kernel, [&](void* stream) { run_copy_kernel(stream, self, source); });
  const auto restore = c10::make_scope_exit([&] { pending_kernel = std::move(outer_kernel); });
  return at::native::copy_(self, source, non_blocking);
}

}  // namespace cudasim::kernels
