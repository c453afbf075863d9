#pragma once

#include <gpucomm/detail/step.h>

namespace gpucomm::detail {

using ScriptObject = c10::intrusive_ptr<c10::ivalue::Object>;

// Gives a script module what `forward` has assigned: numbers on which all replicas agree, and the
// first replica's buffers if they keep their shape.
void write_back_script(c10::ivalue::Object& master, const std::vector<ScriptObject>& replicas);

}  // namespace gpucomm::detail
