#include "kernels/operands.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAFunctions.h>

#include "kernels/traits.h"

namespace cudasim::kernels {

c10::IValue Operands::argument_on_host(size_t index) {
  const c10::IValue& argument = arguments_[index];
  if (argument.isDevice() && argument.toDevice().is_cuda()) {
    const at::Device device = argument.toDevice();
    devices_.insert(device.has_index() ? device.index() : c10::cuda::current_device());
    return at::Device(at::kCPU);
  }
  if (argument.isGenerator()) {
    generator_ = argument.toGenerator();
    return {};
  }
  return map_tensors(argument, [&](const at::Tensor& tensor) {
    return tensor.is_cuda() ? pass_device_tensor(tensor, index) : pass_host_tensor(tensor, index);
  });
}

at::Tensor Operands::pass_host_tensor(const at::Tensor& tensor, size_t index) {
  const bool is_scalar = tensor.dim() == 0;
  const bool is_passed_by_value = is_scalar && !writes_argument(schema_, arguments_, index);
  if (!is_passed_by_value && !accepts_host_argument(schema_, index)) {
    has_host_operand_ = true;
  }
  if (is_scalar && !tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    return tensor.detach().clone();  // a graph keeps the value that a scalar had at capture
  }
  return tensor;
}

at::Tensor Operands::pass_device_tensor(const at::Tensor& tensor, size_t index) {
  devices_.insert(tensor.device().index());
  device_tensors_.push_back(tensor);
  if (!writes_argument(schema_, arguments_, index)) {
    add_spans(tensor, reads_);
    return host_alias(tensor, &storages_);
  }
  add_spans(tensor, writes_);
  outputs_.push_back({tensor, output_on_host(tensor)});
  return outputs_.back().on_host;
}

// An alias cannot be reallocated, so an output that may need to be gets memory of its own.
at::Tensor Operands::output_on_host(const at::Tensor& tensor) {
  if (tensor.is_sparse()) {
    return host_alias(tensor).clone();
  }
  if (tensor.numel() == 0) {
    return at::empty(tensor.sizes(), tensor.options().device(at::kCPU));
  }
  return host_alias(tensor, &storages_);
}

at::Device Operands::device() const {
  return {at::kCUDA, devices_.empty() ? c10::cuda::current_device() : *devices_.begin()};
}

at::Generator Operands::generator() const {
  return generator_.value_or(at::globalContext().defaultGenerator(device()));
}

void Operands::write_back_outputs() {
  for (const auto& [on_device, on_host] : outputs_) {
    if (on_device.is_sparse()) {
      on_device.copy_(to_device(on_host, device(), writes_));
    } else if (on_device.sizes() != on_host.sizes()) {
      host_alias(on_device.resize_(on_host.sizes())).copy_(on_host);
      add_spans(on_device, writes_);
    }
  }
}

c10::IValue Operands::result_on_device(const c10::IValue& result) {
  return map_tensors(result, [&](const at::Tensor& tensor) {
    for (const Output& output : outputs_) {
      if (output.on_host.is_same(tensor)) {
        return output.on_device;
      }
    }
    return to_device(tensor, device(), writes_);
  });
}

Kernel Operands::as_kernel() const {
  return {schema_.name().c_str(), reads_, writes_, flops_of(short_name(schema_), device_tensors_)};
}

}  // namespace cudasim::kernels
