#include "linear.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "../layout.h"
#include "../transports/transport.h"
#include "node.h"

namespace gpucomm::autograd {
namespace {

class LinearBackward : public Node {
 public:
  LinearBackward(const char* name, edge_list edges, std::vector<at::Device> devices,
                 Backward backward)
      : Node(std::move(edges)),
        name_(name),
        devices_(std::move(devices)),
        backward_(std::move(backward)) {}

  std::string name() const override { return c10::str("gpucomm::", name_, "Backward"); }

 private:
  Tensors apply(Tensors&& gradients) override {
    const auto missing = std::ranges::count(gradients, false, &at::Tensor::defined);
    if (missing == std::ssize(gradients)) {
      return Tensors(num_outputs());
    }
    const transports::PassingDeviceSet passing(is_passing_ || missing > 0);
    return across_devices(*this, devices_, [&] { return backward_(gradients); });
  }

  const char* name_;
  const std::vector<at::Device> devices_;
  const Backward backward_;
  const bool is_passing_ = transports::PassingDeviceSet::is_active();
};

}  // namespace

bool is_tracked(at::TensorList inputs) {
  return at::GradMode::is_enabled() && std::ranges::any_of(inputs, &at::Tensor::requires_grad);
}

void record(const char* name, at::TensorList inputs, at::TensorList outputs, Backward backward) {
  edge_list edges;
  for (const auto& input : inputs) {
    edges.push_back(torch::autograd::impl::gradient_edge(input));
  }
  auto devices = devices_of(inputs);
  for (const auto& output : outputs) {
    if (output.defined()) {
      devices.push_back(output.device());
    }
  }
  const auto node =
      make_node<LinearBackward>(name, std::move(edges), std::move(devices), std::move(backward));
  for (const auto& output : outputs) {
    if (output.defined()) {
      attach(output, node);
    } else {
      node->add_input_metadata(Node::undefined_input());
    }
  }
}

Tensors defined_among(const Tensors& gradients) {
  Tensors defined;
  std::ranges::copy_if(gradients, std::back_inserter(defined), &at::Tensor::defined);
  return defined;
}

Tensors materialized(Tensors gradients, at::IntArrayRef sizes, int64_t dim, Devices devices) {
  const at::Tensor model = *std::ranges::find_if(gradients, &at::Tensor::defined);
  at::DimVector shape(model.sizes());
  for (size_t rank = 0; rank < gradients.size(); ++rank) {
    if (!gradients[rank].defined()) {
      shape[dim] = sizes[rank];
      gradients[rank] = at::zeros(shape, at::TensorOptions(devices[rank]).dtype(model.dtype()));
    } else if (gradients[rank].is_sparse()) {
      gradients[rank] = gradients[rank].to_dense();
    }
  }
  return gradients;
}

}  // namespace gpucomm::autograd
