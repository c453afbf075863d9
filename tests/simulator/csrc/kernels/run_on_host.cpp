#include "kernels/run_on_host.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/cpu_kernel.h"
#include "kernels/operands.h"
#include "kernels/tensors.h"
#include "kernels/traits.h"
#include "machine/kernel.h"

namespace cudasim::kernels {
namespace {

// A captured call. Each replay computes it again, into the tensors that the capture returned.
struct Replay {
  c10::OperatorHandle op;
  torch::jit::Stack host_arguments;
  at::Generator generator;
  std::vector<at::Tensor> destinations = {};

  void add_destinations(const c10::IValue& result) {
    for_each_tensor(result,
                    [&](const at::Tensor& tensor) { destinations.push_back(host_alias(tensor)); });
  }

  void operator()() const {
    torch::jit::Stack stack = host_arguments;
    call_cpu_kernel(op, stack, generator);
    const HostDispatchGuard on_host;
    auto destination = destinations.begin();
    for (const c10::IValue& result : stack) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        destination->copy_(tensor);
        ++destination;
      });
    }
  }
};

// Replaces the host arguments at the top of the stack with results on the current device.
void launch(const c10::OperatorHandle& op, torch::jit::Stack& stack, Operands& operands) {
  const c10::FunctionSchema& schema = op.schema();
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
  const at::Generator generator = operands.generator();
  std::optional<Replay> replay;
  if (is_capturing(stream)) {
    replay = Replay{op, torch::jit::last(stack, schema.arguments().size()).vec(), generator};
  }

  prepare_writes(stream, operands.writes());
  call_cpu_kernel(op, stack, generator);

  const HostDispatchGuard on_host;
  operands.write_back_outputs();
  for (auto result = stack.end() - schema.returns().size(); result != stack.end(); ++result) {
    *result = operands.result_on_device(*result);
    if (replay) {
      replay->add_destinations(*result);
    }
  }
  note_kernel(stream, operands.as_kernel(), replay ? std::move(*replay) : std::function<void()>());
}

}  // namespace

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view name = short_name(schema);
  TORCH_CHECK_NOT_IMPLEMENTED(
      op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) || has_sparse_kernel(name),
      "cudasim: ", name, " has no CPU kernel");

  const auto first_argument = stack->end() - schema.arguments().size();
  const torch::jit::Stack arguments(first_argument, stack->end());
  Operands operands(schema, arguments);
  for (size_t i = 0; i < arguments.size(); ++i) {
    first_argument[i] = operands.argument_on_host(i);
  }

  if (operands.spans_devices()) {
    TORCH_CHECK(name.starts_with("_foreach_"),
                "Expected all tensors to be on the same device, but found at least two devices in ",
                name);
    // PyTorch's own fallback, which is one operation for each tensor.
    std::ranges::copy(arguments, first_argument);
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
    return;
  }

  const c10::cuda::CUDAGuard device_guard(operands.device());
  if (waits_for_stream(op, arguments)) {
    c10::cuda::getCurrentCUDAStream().synchronize();
  }
  launch(op, *stack, operands);
}

}  // namespace cudasim::kernels
