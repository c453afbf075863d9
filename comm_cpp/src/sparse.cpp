#include "sparse.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>

#include <algorithm>

#include "layout.h"
#include "streams.h"

namespace gpucomm::sparse {
namespace {

at::Tensor assemble(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef sizes,
                    bool is_coalesced) {
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(at::kSparse),
                                       is_coalesced);
}

at::Tensor on(const at::Tensor& tensor, at::Device device) {
  hold_for_current_stream(tensor);
  return tensor.device() == device ? tensor : sparse::broadcast(tensor, device)[0];
}

Tensors copies_on(const at::Tensor& dense, Devices devices) {
  auto copies = gpucomm::broadcast(dense, devices);
  for (auto& copy : copies) {
    if (copy.is_same(dense)) {
      copy = dense.clone();
    }
  }
  return copies;
}

}  // namespace

bool any(at::TensorList tensors) { return std::ranges::any_of(tensors, &at::Tensor::is_sparse); }

Tensors all_to_all(at::TensorList tensors, const SplitSizes& splits) {
  const auto ranks = devices_of(tensors);
  std::vector<Tensors> received(ranks.size());
  for (size_t from = 0; from < ranks.size(); ++from) {
    const auto pieces = gpucomm::scatter(tensors[from], ranks, splits[from]);
    for (size_t to = 0; to < ranks.size(); ++to) {
      received[to].push_back(pieces[to]);
    }
  }
  Tensors out;
  for (size_t to = 0; to < ranks.size(); ++to) {
    out.push_back(gpucomm::gather(received[to], 0, ranks[to]));
  }
  return out;
}

Tensors broadcast(const at::Tensor& tensor, Devices devices) {
  const auto indices = copies_on(tensor._indices(), devices);
  const auto values = copies_on(tensor._values(), devices);
  Tensors copies;
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    copies.push_back(assemble(indices[rank], values[rank], tensor.sizes(), tensor.is_coalesced()));
  }
  return copies;
}

Tensors scatter(const at::Tensor& tensor, Devices devices, at::IntArrayRef sizes, int64_t dim) {
  hold_for_current_stream(tensor);
  Tensors pieces;
  int64_t start = 0;
  for (size_t rank = 0; rank < sizes.size(); start += sizes[rank++]) {
    // Along a dense dimension the piece is still a view of the tensor, so it is always copied.
    pieces.push_back(
        sparse::broadcast(tensor.narrow_copy(dim, start, sizes[rank]), devices[rank])[0]);
  }
  return pieces;
}

at::Tensor gather(at::TensorList tensors, int64_t dim, at::Device destination) {
  Tensors arrived;
  for (const auto& tensor : tensors) {
    arrived.push_back(on(tensor, destination));
  }
  return at::cat(arrived, dim);
}

at::Tensor reduce_add(at::TensorList inputs, at::Device destination) {
  Tensors dense;
  Tensors indices;
  Tensors values;
  for (const auto& input : inputs) {
    if (input.is_sparse()) {
      indices.push_back(input._indices());
      values.push_back(input._values());
    } else {
      dense.push_back(input);
    }
  }
  // Entries with equal indices stand for their sum, so concatenating them adds the tensors.
  const auto total = assemble(gpucomm::gather(indices, 1, destination),
                              gpucomm::gather(values, 0, destination), inputs[0].sizes(), false);
  return dense.empty() ? total : gpucomm::reduce_add(dense, destination).add_(total);
}

}  // namespace gpucomm::sparse
