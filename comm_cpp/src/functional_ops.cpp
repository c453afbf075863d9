// The public functions as ops that return new tensors, which is what torch.compile traces. Their
// shapes and gradients under tracing are in gpucomm/_ops.py.
#include <ATen/ops/_foreach_copy.h>
#include <gpucomm/collectives.h>
#include <torch/library.h>

#include "checks.h"
#include "layout.h"
#include "reduction.h"
#include "splits.h"

namespace gpucomm::functional {
namespace {

// No result of an op may share memory with an argument.
Tensors apart_from(const at::Tensor& input, Tensors results) {
  for (auto& result : results) {
    if (result.is_alias_of(input)) {
      result = result.clone();
    }
  }
  return results;
}

// Nor with another result.
void append_copies(at::TensorList views, Tensors& results) {
  const size_t start = results.size();
  for (const auto& view : views) {
    results.push_back(empty_like_on(view, view.device()));
  }
  if (!views.empty()) {
    at::_foreach_copy_(at::TensorList(results).slice(start), views);
  }
}

Tensors broadcast(const at::Tensor& tensor, std::vector<at::Device> devices) {
  return apart_from(tensor, gpucomm::broadcast(tensor, devices));
}

Tensors scatter(const at::Tensor& tensor, std::vector<at::Device> devices,
                at::OptionalIntArrayRef chunk_sizes, int64_t dim) {
  return apart_from(tensor, gpucomm::scatter(tensor, devices, chunk_sizes, dim));
}

at::Tensor gather(at::TensorList tensors, int64_t dim, at::Device destination) {
  return gpucomm::gather(tensors, dim, destination);
}

at::Tensor reduce_add(at::TensorList inputs, at::Device destination) {
  return gpucomm::reduce_add(inputs, destination);
}

Tensors broadcast_coalesced(at::TensorList tensors, std::vector<at::Device> devices,
                            int64_t buffer_size) {
  Tensors results;
  for (const auto& views : gpucomm::broadcast_coalesced(tensors, devices, buffer_size)) {
    append_copies(views, results);
  }
  return results;
}

Tensors reduce_add_coalesced(at::TensorList inputs, int64_t ranks, at::Device destination,
                             int64_t buffer_size) {
  Check("reduce_add_coalesced")
      .that(ranks > 0 && inputs.size() % ranks == 0, "ranks is ", ranks, ", but must divide the ",
            inputs.size(), " inputs");
  const size_t count = inputs.size() / ranks;
  std::vector<Tensors> by_rank;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    by_rank.push_back(inputs.slice(rank * count, count).vec());
  }
  Tensors results;
  append_copies(gpucomm::reduce_add_coalesced(by_rank, destination, buffer_size), results);
  return results;
}

Tensors all_reduce(at::TensorList tensors, std::string_view op) {
  return gpucomm::all_reduce(tensors, reduction_named(op));
}

Tensors reduce_scatter(at::TensorList tensors, std::string_view op,
                       at::OptionalIntArrayRef chunk_sizes) {
  return gpucomm::reduce_scatter(tensors, reduction_named(op), chunk_sizes);
}

Tensors all_to_all_single(at::TensorList tensors, at::OptionalIntArrayRef split_sizes) {
  return gpucomm::all_to_all_single(tensors, unflattened(split_sizes, tensors.size()));
}

template <auto kKernel>
void define(torch::Library& library, const char* name, const char* signature) {
  library.def(c10::str(name, signature).c_str(), {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl(name, key, TORCH_FN(kKernel));
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpucomm, library) {
  library.set_python_module("gpucomm._ops");
  define<broadcast>(library, "broadcast", "(Tensor tensor, Device[] devices) -> Tensor[]");
  define<scatter>(library, "scatter",
                  "(Tensor tensor, Device[] devices, SymInt[]? chunk_sizes, int dim) -> Tensor[]");
  define<gather>(library, "gather", "(Tensor[] tensors, int dim, Device destination) -> Tensor");
  define<reduce_add>(library, "reduce_add", "(Tensor[] inputs, Device destination) -> Tensor");
  define<broadcast_coalesced>(library, "broadcast_coalesced",
                              "(Tensor[] tensors, Device[] devices, int buffer_size) -> Tensor[]");
  define<reduce_add_coalesced>(
      library, "reduce_add_coalesced",
      "(Tensor[] inputs, int ranks, Device destination, int buffer_size) -> Tensor[]");
  define<all_reduce>(library, "all_reduce", "(Tensor[] tensors, str op) -> Tensor[]");
  define<all_gather_into_tensor>(library, "all_gather_into_tensor",
                                 "(Tensor[] tensors) -> Tensor[]");
  define<reduce_scatter>(library, "reduce_scatter",
                         "(Tensor[] tensors, str op, SymInt[]? chunk_sizes) -> Tensor[]");
  define<all_to_all_single>(library, "all_to_all_single",
                            "(Tensor[] tensors, SymInt[]? split_sizes) -> Tensor[]");
}

}  // namespace gpucomm::functional
