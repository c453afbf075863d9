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

Tensors defined_among(const Tensors& gradients);

// The gradients of pieces that have `sizes` along `dim`, all dense. A piece that the loss does not
// depend on has none, and gets zeros on its entry of `devices`.
Tensors materialized(Tensors gradients, at::IntArrayRef sizes, int64_t dim, Devices devices);

}  // namespace gpucomm::autograd
