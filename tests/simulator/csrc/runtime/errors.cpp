#include "runtime/errors.h"

#include <utility>

namespace cudasim {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

}  // namespace

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

}  // extern "C"
}  // namespace cudasim
