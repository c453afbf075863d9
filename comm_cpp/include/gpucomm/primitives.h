// Moving and summing tensors between the devices of one process.
//
// A rank is a position in a list, so the CPU and repeated devices are valid ranks.
//
// Streams: a call is ordered after the current stream of each input's device, and its results are
// ready on the current stream of theirs. An input may be freed, and a CPU input overwritten, as
// soon as the call returns. A CPU result is complete on return.
//
// Every function may be called from several threads at once. It checks its arguments before it
// queues any work. The `_out` forms refuse tensors that need a gradient; the others are
// differentiable.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace gpucomm {

using Tensors = std::vector<at::Tensor>;
using Devices = at::ArrayRef<at::Device>;

/// Where a result goes. `std::nullopt` is the CPU.
using Destination = std::optional<at::Device>;

inline constexpr int64_t kDefaultBufferSize = int64_t{25} << 20;

/// Returns `tensor` on each of `devices`. Unless a gradient is being recorded, the first rank on
/// the tensor's own device gets the tensor itself.
Tensors broadcast(const at::Tensor& tensor, Devices devices);
void broadcast_out(const at::Tensor& tensor, at::TensorList out);

/// Splits `tensor` along `dim` and sends piece i to `devices[i]`. Without `chunk_sizes` it splits
/// as `Tensor::chunk` does, which may give fewer pieces than devices. Unless a gradient is being
/// recorded, the first rank on the tensor's own device gets a view.
///
/// Piece i is ready on `streams[i]`, where one is given.
Tensors scatter(const at::Tensor& tensor, Devices devices,
                at::OptionalIntArrayRef chunk_sizes = std::nullopt, int64_t dim = 0,
                at::ArrayRef<std::optional<c10::Stream>> streams = {});
void scatter_out(const at::Tensor& tensor, at::TensorList out, int64_t dim = 0,
                 at::ArrayRef<std::optional<c10::Stream>> streams = {});

/// Concatenates `tensors` along `dim` into a new tensor at `destination`.
at::Tensor gather(at::TensorList tensors, int64_t dim, Destination destination);
void gather_out(at::TensorList tensors, const at::Tensor& out, int64_t dim = 0);

/// Sums `inputs` into a new tensor at `destination`. Integers wrap, and booleans are or-ed.
/// The sum is sparse if all the inputs are.
at::Tensor reduce_add(at::TensorList inputs, Destination destination);
/// `out` may be one of the inputs.
void reduce_add_out(at::TensorList inputs, const at::Tensor& out);

/// Broadcasts many tensors of one device, packed into buffers of about `buffer_size` bytes.
/// Returns one list for each of `devices`.
std::vector<Tensors> broadcast_coalesced(at::TensorList tensors, Devices devices,
                                         int64_t buffer_size = kDefaultBufferSize);

/// Result i is the sum of `inputs[rank][i]` over all ranks. Each rank's tensors share a device.
Tensors reduce_add_coalesced(at::ArrayRef<Tensors> inputs, Destination destination,
                             int64_t buffer_size = kDefaultBufferSize);

/// The sizes of the pieces when `scatter` is given none.
std::vector<int64_t> chunk_sizes(int64_t total, int64_t ranks);

/// The current GPU, or the CPU if all of `inputs` are there.
at::Device default_destination(at::TensorList inputs);

}  // namespace gpucomm
