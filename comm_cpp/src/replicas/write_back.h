#pragma once

#include "../buckets.h"
#include "../layout.h"

namespace gpucomm {

// If the first replica has given its version of a tensor other memory, gives that to the master.
inline void adopt_data(const at::Tensor& master, const at::Tensor& copy) {
  if (fits_in_bucket(master) && copy.device() == master.device() && !is_same_view(copy, master)) {
    master.set_data(copy);
  }
}

}  // namespace gpucomm
