// What our autograd nodes have in common.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "../streams.h"

namespace gpucomm::autograd {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;

// A `shared_ptr` in torch 2.11, and an `intrusive_ptr` from 2.13.
using NodePtr = decltype(Edge::function);

template <typename T, typename Ptr = NodePtr, typename... Arguments>
Ptr make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Ptr, std::shared_ptr<Node>>) {
    return std::make_shared<T>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  }
}

// Makes `node` the receiver of `output`'s gradient, as its next input.
inline void attach(const at::Tensor& output, const NodePtr& node) {
  torch::autograd::impl::set_gradient_edge(output, {node, node->add_input_metadata(output)});
}

// The engine knows one stream for a node: it makes that one wait for all incoming gradients, and
// takes all outgoing ones to be ready on it. This extends both to a node that uses several GPUs.
template <typename Work>
Tensors across_devices(Node& node, Devices devices, Work work) {
  const auto own = node.stream();
  if (!own) {
    return work();
  }
  const auto streams = current_streams(devices);
  order_after(*own, streams);
  auto gradients = work();
  for (const auto stream : streams) {
    order_after(stream, *own);
  }
  return gradients;
}

}  // namespace gpucomm::autograd
