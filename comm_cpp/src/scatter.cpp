#include <gpucomm/primitives.h>

#include <algorithm>

#include "autograd/linear.h"
#include "below_autograd.h"
#include "checks.h"
#include "layout.h"
#include "ops.h"
#include "sparse.h"
#include "streams.h"

namespace gpucomm {
namespace {

using OptionalStreams = at::ArrayRef<std::optional<c10::Stream>>;

// Runs `send` so that piece i is ready on `streams[i]`, or on its current stream if that is empty.
template <typename Send>
Tensors on_streams(const Check& check, const at::Tensor& tensor, Devices devices,
                   OptionalStreams streams, Send send) {
  if (streams.empty()) {
    return send();
  }
  check.that(streams.size() == devices.size(), "streams has ", streams.size(),
             " entries, but must have one for each of the ", devices.size(), " devices");
  Streams chosen;  // for the GPU ranks, in order
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    const auto device = streams[rank] ? streams[rank]->device() : devices[rank];
    check.that(device == devices[rank], Name{"streams"}[rank], " is on ", device,
               ", but must be on its rank's device, ", devices[rank]);
    if (device.is_cuda()) {
      chosen.push_back(streams[rank] ? *streams[rank] : current_stream(device));
    }
  }
  for (const auto stream : chosen) {
    if (stream.device() == tensor.device()) {
      order_after(current_stream(tensor.device()), stream);
    }
  }
  // A guard that sets a GPU's stream twice would not restore it.
  Streams last_of_each;
  for (const auto stream : chosen) {
    std::erase_if(last_of_each,
                  [&](c10::Stream other) { return other.device() == stream.device(); });
    last_of_each.push_back(stream);
  }
  const c10::MultiStreamGuard guard(last_of_each);
  auto pieces = send();
  // Ranks that share a GPU were all served on the last of their streams.
  auto stream = chosen.begin();
  for (const auto& piece : pieces) {
    if (piece.is_cuda()) {
      order_after(current_stream(piece.device()), *stream);
      const c10::MultiStreamGuard own(*stream++);
      hold_for_current_stream(piece);
    }
  }
  return pieces;
}

Tensors scatter_dense(const at::Tensor& tensor, Devices devices, at::IntArrayRef sizes, int64_t dim,
                      bool may_share) {
  Tensors out;
  out.reserve(sizes.size());
  int64_t start = 0;
  for (size_t rank = 0; rank < sizes.size(); start += sizes[rank++]) {
    if (devices[rank] == tensor.device() && std::exchange(may_share, false)) {
      const auto source = tensor.requires_grad() ? tensor.detach() : tensor;
      out.push_back(source.narrow(dim, start, sizes[rank]));
    } else {
      const BelowAutograd below;
      out.push_back(empty_piece_on(tensor, dim, sizes[rank], devices[rank]));
    }
  }
  const BelowAutograd below;
  ops::scatter_(tensor, out, dim);
  return out;
}

}  // namespace

std::vector<int64_t> chunk_sizes(int64_t total, int64_t ranks) {
  if (total == 0) {
    return std::vector<int64_t>(ranks, 0);
  }
  const int64_t size = (total + ranks - 1) / ranks;
  std::vector<int64_t> sizes;
  for (int64_t left = total; left > 0; left -= size) {
    sizes.push_back(std::min(left, size));
  }
  return sizes;
}

Tensors scatter(const at::Tensor& tensor, Devices requested, at::OptionalIntArrayRef chunk_sizes,
                int64_t dim, OptionalStreams streams) {
  const Check check("scatter");
  check.tensor(tensor, {"tensor"});
  const auto devices = check.targets(requested, tensor);
  dim = check.dim(dim, tensor, {"tensor"});
  if (chunk_sizes) {
    check.split(*chunk_sizes, {"chunk_sizes"}, devices.size(), tensor, {"tensor"}, dim);
  }
  const auto sizes = chunk_sizes ? chunk_sizes->vec()
                                 : gpucomm::chunk_sizes(tensor.size(dim), std::ssize(devices));
  const bool tracked = autograd::is_tracked(tensor);
  return on_streams(check, tensor, devices, streams, [&] {
    Tensors out;
    if (tensor.is_sparse()) {
      const BelowAutograd below;
      out = sparse::scatter(tensor, devices, sizes, dim);
    } else {
      out = scatter_dense(tensor, devices, sizes, dim, /*may_share=*/!tracked);
    }
    if (tracked) {
      autograd::record(
          "Scatter", tensor, out, [source = tensor.device(), sizes, dim](const Tensors& gradients) {
            const std::vector<at::Device> zeros_on(sizes.size(), source);
            return Tensors{
                gather(autograd::materialized(gradients, sizes, dim, zeros_on), dim, source)};
          });
    }
    return out;
  });
}

void scatter_out(const at::Tensor& tensor, at::TensorList out, int64_t dim,
                 OptionalStreams streams) {
  const Check check("scatter");
  check.tensor(tensor, {"tensor"});
  check.out_list(out, tensor);
  dim = check.dim(dim, tensor, {"tensor"});
  const auto sizes = check.pieces_of(out, {"out"}, tensor, {"tensor"}, dim);
  const auto devices = devices_of(out);
  on_streams(check, tensor, devices, streams, [&] {
    if (tensor.is_sparse()) {
      const auto pieces = scatter(tensor, devices, sizes, dim);
      for (size_t rank = 0; rank < out.size(); ++rank) {
        out[rank].copy_(pieces[rank]);
      }
    } else {
      ops::scatter_(tensor, out, dim);
    }
    return out.vec();
  });
}

}  // namespace gpucomm
