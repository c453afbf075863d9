#include "kernels/cpu_kernel.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDAStream.h>

#include <mutex>

#include "kernels/tensors.h"
#include "machine/kernel.h"

namespace cudasim::kernels {
namespace {

constexpr uint64_t kOffsetPerDraw = 4;      // Philox offsets are multiples of four
constexpr uint64_t kSeedSpacing = 1000003;  // keeps the draws of neighbouring seeds apart

// The arguments at the top of a stack, by name.
class NamedArguments {
 public:
  NamedArguments(const c10::FunctionSchema& schema, torch::jit::Stack& stack)
      : schema_(schema), stack_(stack) {}

  bool has(const char* name) const { return schema_.argumentIndexWithName(name).has_value(); }

  c10::IValue& operator[](const char* name) const {
    const size_t index = schema_.argumentIndexWithName(name).value();
    return torch::jit::peek(stack_, index, schema_.arguments().size());
  }

 private:
  const c10::FunctionSchema& schema_;
  torch::jit::Stack& stack_;
};

// Advances the device's own generator, so that seeding and saved states work per device.
at::Generator draw_cpu_generator(at::Generator device_generator) {
  if (is_capturing(c10::cuda::getCurrentCUDAStream().stream())) {
    return at::detail::createCPUGenerator();  // a capture draws nothing; each replay does
  }
  std::lock_guard lock(device_generator.mutex());
  const uint64_t offset = device_generator.get_offset();
  device_generator.set_offset(offset + kOffsetPerDraw);
  return at::detail::createCPUGenerator(device_generator.current_seed() * kSeedSpacing + offset);
}

// The CPU kernel takes no generator, and would draw from the host's.
std::pair<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double probability,
                                          const at::Generator& generator) {
  const double keep = 1 - probability;
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(keep, generator);
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

// The CPU's softmax can neither widen its input nor narrow its gradient; autograd narrows it.
void avoid_mixed_precision_softmax(const std::string& name, const NamedArguments& arguments) {
  if (arguments.has("half_to_float") && arguments["half_to_float"].toBool()) {
    arguments["self"] = arguments["self"].toTensor().to(at::kFloat);
    arguments["half_to_float"] = false;
  }
  if (name.ends_with("softmax_backward_data") && arguments.has("input_dtype")) {
    arguments["input_dtype"] = arguments["grad_output"].toTensor().scalar_type();
  }
}

}  // namespace

void call_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                     const at::Generator& device_generator) {
  const HostDispatchGuard on_host;
  const c10::FunctionSchema& schema = op.schema();
  const NamedArguments arguments(schema, stack);
  if (schema.name() == "aten::native_dropout" &&
      arguments["train"].toOptional<bool>().value_or(true)) {
    const auto [output, mask] = dropout(arguments["input"].toTensor(), arguments["p"].toDouble(),
                                        draw_cpu_generator(device_generator));
    torch::jit::drop(stack, schema.arguments().size());
    torch::jit::push(stack, output, mask);
    return;
  }
  if (arguments.has("generator")) {
    arguments["generator"] = draw_cpu_generator(device_generator);
  }
  avoid_mixed_precision_softmax(schema.name(), arguments);
  op.callBoxed(stack);
}

}  // namespace cudasim::kernels
