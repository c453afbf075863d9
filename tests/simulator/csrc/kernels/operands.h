#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <optional>
#include <set>
#include <vector>

#include "kernels/tensors.h"
#include "machine/kernel.h"

namespace cudasim::kernels {

// Translates one call's operands from the device to the host, and its results back. On the way it
// collects the memory that the CUDA kernel would have read and written.
class Operands {
 public:
  Operands(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments)
      : schema_(schema), arguments_(arguments) {}

  // What the CPU kernel gets in place of `arguments[index]`.
  c10::IValue argument_on_host(size_t index);

  // These describe the arguments translated so far.
  bool spans_devices() const { return devices_.size() > 1 || has_host_operand_; }
  at::Device device() const;
  at::Generator generator() const;
  const std::vector<Span>& writes() const { return writes_; }

  // Call these after the CPU kernel has run, in this order.
  void write_back_outputs();
  c10::IValue result_on_device(const c10::IValue& result);
  Kernel as_kernel() const;

 private:
  // An argument that the kernel writes.
  struct Output {
    at::Tensor on_device;
    at::Tensor on_host;
  };

  at::Tensor pass_host_tensor(const at::Tensor& tensor, size_t index);
  at::Tensor pass_device_tensor(const at::Tensor& tensor, size_t index);
  at::Tensor output_on_host(const at::Tensor& tensor);

  const c10::FunctionSchema& schema_;
  const torch::jit::Stack& arguments_;

  std::set<c10::DeviceIndex> devices_;
  bool has_host_operand_ = false;
  std::optional<at::Generator> generator_;
  std::vector<at::Tensor> device_tensors_;
  std::vector<Output> outputs_;
  HostStorages storages_;
  std::vector<Span> reads_;
  std::vector<Span> writes_;
};

}  // namespace cudasim::kernels
