#include "copy.h"

#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

#include "../streams.h"
#include "host/reduce.h"

namespace gpucomm::transports {

// Where the bytes are in the same order, `copy_` takes longer to find that out than to queue them.
void copy_on_one_stream(const Transfer& transfer) {
  const auto& [source, target] = transfer;
  const bool is_plain =
      target.is_non_overlapping_and_dense() && is_stored_as(source, target.strides());
  if (is_plain && source.is_cpu() && target.is_cpu()) {
    return host::copy(source, target);
  }
  static const auto memcpy_async =
      reinterpret_cast<int (*)(void*, const void*, size_t, int, void*)>(
          dlsym(RTLD_DEFAULT, "cudaMemcpyAsync"));
  if (!is_plain || !memcpy_async) {
    target.copy_(source, /*non_blocking=*/true);
    return;
  }
  constexpr int kInferDirection = 4;
  const auto gpu = source.is_cuda() ? source.device() : target.device();
  const c10::DeviceGuard guard(gpu);
  const int error =
      memcpy_async(target.mutable_data_ptr(), source.const_data_ptr(), source.nbytes(),
                   kInferDirection, current_stream(gpu).native_handle());
  TORCH_CHECK(error == 0, "gpucomm: a copy from ", source.device(), " to ", target.device(),
              " failed with CUDA error ", error);
}

Transfer made_dense(const Transfer& transfer, Landings& landings) {
  const auto& [source, target] = transfer;
  const auto strides = dense_strides(target.is_non_overlapping_and_dense() ? target : source);
  return {stored_as(source, strides), landings.add(target, strides)};
}

}  // namespace gpucomm::transports
