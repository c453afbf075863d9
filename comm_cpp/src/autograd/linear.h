// Every primitive is linear, so its gradient is another primitive and needs no saved tensor.
#pragma once

#include <gpucomm/primitives.h>

#include <functional>

namespace gpucomm::autograd {

// Whether a call on these inputs must record its gradient.
bool is_tracked(at::TensorList inputs);

// Takes the outputs' gradients, of which at least one is defined, and returns the inputs'.
using Backward = std::function<Tensors(const Tensors&)>;

// Gives `outputs` a history. An undefined output stands for one that needs no gradient.
void record(const char* name, at::TensorList inputs, at::TensorList outputs, Backward backward);

}  // namespace gpucomm::autograd
