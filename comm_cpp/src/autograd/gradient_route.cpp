#include "gradient_route.h"

#include <ATen/ops/zeros.h>

#include <limits>

#include "../layout.h"
#include "../transports/transport.h"
#include "node.h"

namespace gpucomm::autograd {
namespace {

using SharedBucket = std::shared_ptr<const Bucket>;

// A device's thread runs its ready node of the highest sequence number first, and numbers from
// different threads are unrelated. Sending must not queue behind the rest of backward, and
// Deliver, which makes the compute stream wait for the reduction, must.
constexpr uint64_t kRunFirst = std::numeric_limits<uint64_t>::max() - 1;
constexpr uint64_t kRunLast = 0;

// A buffer travels with a mask of the slots that hold a gradient, so that a tensor which no rank
// used gets none. The mask is on the CPU, and a float because edges carry nothing else.
at::Tensor empty_mask(const Bucket& bucket) {
  return at::zeros({std::ssize(bucket.slots)}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
}

// Adds a buffer on `device` and its mask to a node's inputs, and returns the edges to them.
edge_list expect_buffer(const NodePtr& node, const Bucket& bucket, at::Device device) {
  const auto add = [&](at::Device where, at::ScalarType dtype, int64_t numel) {
    const c10::SymInt size(numel);
    return Edge(node, node->add_input_metadata(at::TensorOptions(where).dtype(dtype), size,
                                               /*is_tensor_subclass=*/false, /*is_nested=*/false,
                                               /*grad_dtype=*/dtype));
  };
  return {add(device, bucket.dtype, bucket.numel),
          add(at::kCPU, at::kFloat, std::ssize(bucket.slots))};
}

// After a buffer and its mask comes one edge for each slot, for gradients that a buffer does not
// suit.
constexpr size_t kFirstDirectEdge = 2;

// In: a summed buffer, its mask and the direct gradients. Out: the gradient of each source.
class Deliver : public Node {
 public:
  Deliver(SharedBucket bucket, edge_list sources)
      : Node(kRunLast, std::move(sources)), bucket_(std::move(bucket)) {}

  std::string name() const override { return "gpucomm::Deliver"; }

 private:
  Tensors apply(Tensors&& inputs) override {
    Tensors gradients(std::make_move_iterator(inputs.begin() + kFirstDirectEdge),
                      std::make_move_iterator(inputs.end()));
    if (inputs[0].defined()) {
      const float* used = inputs[1].const_data_ptr<float>();
      for (size_t i = 0; i < gradients.size(); ++i) {
        if (used[i] != 0) {
          auto summed = bucket_->slots[i].view_in(inputs[0]);
          gradients[i] = gradients[i].defined() ? summed.add(gradients[i]) : std::move(summed);
        }
      }
    }
    return gradients;
  }

  const SharedBucket bucket_;
};

// In: a buffer and a mask from each rank that sent one. Out: their sums.
class Reduce : public Node {
 public:
  Reduce(at::Device root, edge_list to_deliver)
      : Node(kRunFirst, std::move(to_deliver)), root_(root) {}

  std::string name() const override { return "gpucomm::Reduce"; }

 private:
  Tensors apply(Tensors&& inputs) override {
    Tensors buffers;
    Tensors masks;
    for (size_t i = 0; i < inputs.size(); i += 2) {
      if (inputs[i].defined()) {
        buffers.push_back(std::move(inputs[i]));
        masks.push_back(std::move(inputs[i + 1]));
      }
    }
    if (buffers.empty()) {
      return Tensors(2);
    }
    // The side streams let the rest of backward run meanwhile. The engine has made the node's own
    // stream, which is one of them, wait for every Pack.
    const auto own = stream();
    const auto streams = side_streams(devices_of(buffers), SideJob::kReduce);
    const c10::MultiStreamGuard guard(streams);
    if (own) {
      order_after(*own, streams);
    }
    const transports::PassingDeviceSet passing(is_passing_ || 2 * buffers.size() < inputs.size());
    auto total = sum(buffers);
    if (own && root_.is_cuda()) {
      order_after(current_stream(root_), *own);  // the same stream, if the root is the first rank
    }
    for (size_t i = 1; i < masks.size(); ++i) {
      masks[0].add_(masks[i]);
    }
    return {std::move(total), std::move(masks[0])};
  }

  // Summing into the root's own buffer keeps its peak memory level with the other ranks'. A buffer
  // of one tensor may be a gradient that a hook has kept, or that another edge carries.
  at::Tensor sum(const Tensors& buffers) const {
    const auto& own = buffers[0];
    if (own.device() != root_ || own.use_count() > 1 || own.storage().use_count() > 1 ||
        own.storage().nbytes() != own.nbytes()) {
      return reduce_add(buffers, root_);
    }
    reduce_add_out(buffers, own);
    return own;
  }

  const at::Device root_;
  const bool is_passing_ = transports::PassingDeviceSet::is_active();
};

// In: the gradients of one rank's copies. Out: a buffer and its mask for Reduce, and the direct
// gradients for Deliver.
class Pack : public Node {
 public:
  Pack(SharedBucket bucket, at::Device root, edge_list edges)
      : Node(kRunFirst, std::move(edges)), bucket_(std::move(bucket)), root_(root) {}

  std::string name() const override { return "gpucomm::Pack"; }

 private:
  // A buffer is not differentiable, and is not worth sending mostly empty. Reentrant checkpointing
  // would otherwise send a whole one for every segment.
  bool buffer_suits(const Tensors& gradients) const {
    int64_t total = 0;
    int64_t filled = 0;
    for (size_t i = 0; i < gradients.size(); ++i) {
      total += bucket_->slots[i].numel;
      if (gradients[i].defined() && fits_in_bucket(gradients[i])) {
        filled += bucket_->slots[i].numel;
      }
    }
    return !at::GradMode::is_enabled() && filled > 0 && 4 * filled >= 3 * total;
  }

  Tensors apply(Tensors&& gradients) override {
    Tensors out(num_outputs());
    const bool packs = buffer_suits(gradients);
    std::vector<size_t> direct;
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined() && !(packs && fits_in_bucket(gradients[i]))) {
        direct.push_back(kFirstDirectEdge + i);
        out[direct.back()] = std::exchange(gradients[i], at::Tensor());
      }
    }
    if (packs) {
      out[0] = bucket_->flatten(gradients);
      out[1] = empty_mask(*bucket_);
      std::ranges::transform(gradients, out[1].mutable_data_ptr<float>(), &at::Tensor::defined);
    }
    if (direct.empty() || out[direct[0]].device() == root_) {
      return out;
    }
    const transports::PassingDeviceSet passing(true);
    return across_devices(*this, root_, [&] {
      for (const size_t i : direct) {
        out[i] = broadcast(out[i], root_)[0];
      }
      return std::move(out);
    });
  }

  const SharedBucket bucket_;
  const at::Device root_;
};

// Shares memory and the version counter, as `detach` does, and may take a history of its own.
at::Tensor twin_of(const at::Tensor& tensor) {
  const auto* impl = tensor.unsafeGetTensorImpl();
  return at::Tensor(impl->shallow_copy_and_detach(impl->version_counter(),
                                                  /*allow_tensor_metadata_change=*/true));
}

}  // namespace

void route_gradients(Bucket planned, at::TensorList sources, std::vector<Tensors>& copies) {
  const auto bucket = std::make_shared<const Bucket>(std::move(planned));
  const size_t first = bucket->slots[0].index;
  const auto root = sources[first].device();
  edge_list to_sources;
  for (const auto& slot : bucket->slots) {
    to_sources.push_back(torch::autograd::impl::gradient_edge(sources[slot.index]));
  }

  const auto deliver = make_node<Deliver>(bucket, std::move(to_sources));
  const auto reduce = make_node<Reduce>(root, expect_buffer(deliver, *bucket, root));
  edge_list direct;
  for (const auto& slot : bucket->slots) {
    direct.emplace_back(deliver, deliver->add_input_metadata(sources[slot.index]));
  }
  for (auto& rank : copies) {
    const auto device = rank[first].device();
    edge_list edges;
    {
      // A node runs on the stream that was current when its first GPU input was declared.
      const c10::MultiStreamGuard guard(side_streams(device, SideJob::kReduce));
      edges = expect_buffer(reduce, *bucket, device);
    }
    edges.insert(edges.end(), direct.begin(), direct.end());
    const auto pack = make_node<Pack>(bucket, root, std::move(edges));
    for (const auto& slot : bucket->slots) {
      auto& copy = rank[slot.index];
      if (copy.is_same(sources[slot.index])) {
        copy = twin_of(copy);
      }
      attach(copy, pack);
    }
  }
}

}  // namespace gpucomm::autograd
