// The calls that nvcc emits to register and launch kernels. Device code never runs: a launch
// computes `pending_kernel` in its place.
#include <cstdio>

#include "machine/kernel.h"
#include "runtime/errors.h"

namespace cudasim {
namespace {

thread_local cudaStream_t configured_stream = nullptr;

cudaError_t launch_pending_kernel(cudaStream_t stream) {
  if (!pending_kernel) {
    std::fputs("cudasim: a CUDA kernel with no host implementation was launched\n", stderr);
    return fail(cudaErrorNoKernelImageForDevice);
  }
  const auto kernel = pending_kernel;  // a copy, since running it may set another
  kernel(stream);
  return cudaSuccess;
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

cudaError_t __cudaGetKernel(cudaKernel_t*, const void*) { return cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured_stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_pending_kernel(stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_pending_kernel(stream);
}

}  // extern "C"
}  // namespace cudasim
