#include "kernels/traits.h"

#include <algorithm>
#include <initializer_list>

#include "kernels/tensors.h"

namespace cudasim::kernels {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// Indices on the host must be uploaded, and a mask must be counted.
bool indexing_waits(const c10::IValue& indices) {
  bool waits = false;
  for_each_tensor(indices, [&](const at::Tensor& index) {
    const bool is_mask = index.itemsize() == 1;
    waits = waits || index.is_cpu() || is_mask;
  });
  return waits;
}

}  // namespace

std::string_view short_name(const c10::FunctionSchema& schema) {
  const std::string_view name = schema.name();
  return name.substr(name.find("::") + 2);
}

bool launches_no_kernel(std::string_view name) {
  const bool allocates =
      is_one_of(name, {"empty", "empty_strided", "resize_", "_efficientzerotensor", "_pin_memory"});
  const bool aliases = is_one_of(name, {"as_strided", "view", "_reshape_alias", "unfold",
                                        "view_as_real", "view_as_complex", "set_"});
  const bool uses_only_metadata = is_one_of(name, {"is_set_to", "is_pinned", "record_stream",
                                                   "_fused_sdp_choice", "_has_same_storage_numel"});
  return allocates || aliases || uses_only_metadata || name == "_local_scalar_dense";
}

bool chooses_cuda_backend(const c10::FunctionSchema& schema) {
  return schema.overload_name().empty() &&
         is_one_of(short_name(schema), {"convolution", "convolution_backward"});
}

bool has_sparse_kernel(std::string_view name) {
  return is_one_of(name, {"_coalesce", "add", "add_"});
}

bool writes_argument(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments,
                     size_t index) {
  const c10::Argument& argument = schema.arguments()[index];
  if (argument.alias_info() && argument.alias_info()->isWrite()) {
    return true;
  }
  // Its schema does not say that training updates the running statistics.
  return schema.name() == "aten::native_batch_norm" && argument.name().starts_with("running_") &&
         arguments[schema.argumentIndexWithName("training").value()].toBool();
}

bool accepts_host_argument(const c10::FunctionSchema& schema, size_t index) {
  const std::string& argument = schema.arguments()[index].name();
  return is_one_of(short_name(schema), {"index", "_index_put_impl_", "_ctc_loss"}) &&
         is_one_of(argument, {"indices", "input_lengths", "target_lengths"});
}

bool waits_for_stream(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
  const std::string& name = op.schema().name();
  if (name == "aten::repeat_interleave") {
    const c10::IValue& output_size = arguments.back();
    return output_size.isNone();
  }
  if (name == "aten::index") {
    return indexing_waits(arguments[1]);
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

double flops_of(std::string_view name, const std::vector<at::Tensor>& operands) {
  const bool has_addend = is_one_of(name, {"addmm", "baddbmm"});
  if (!has_addend && !is_one_of(name, {"mm", "bmm"})) {
    return 0;
  }
  const size_t left = has_addend ? 1 : 0;
  return 2.0 * operands[left].numel() * operands[left + 1].size(-1);
}

}  // namespace cudasim::kernels
