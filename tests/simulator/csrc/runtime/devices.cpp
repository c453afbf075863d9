// Finding, describing and selecting devices.
#include <cuda.h>

#include <algorithm>
#include <cstring>

#include "runtime/capture_rules.h"

namespace cudasim {
extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = Machine::get().device_count;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= Machine::get().device_count) {
    return fail(cudaErrorInvalidDevice);
  }
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  std::strcpy(properties->name, "Simulated GPU");
  const int number = Machine::get().visible.at(device);
  properties->uuid.bytes[15] = static_cast<char>(number + 1);
  properties->pciBusID = number + 1;
  properties->totalGlobalMem = kDeviceBytes;
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  std::fill_n(properties->maxThreadsDim, 3, 1024);
  std::fill_n(properties->maxGridSize, 3, INT32_MAX);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  *can_access = Machine::get().peer_access && device != peer;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  if (LockedMachine()->suffers(Fault::kPeerRefusal, current_device, peer)) {
    return fail(cudaErrorTooManyPeers);
  }
  return Machine::get().peer_access ? cudaSuccess : fail(cudaErrorPeerAccessUnsupported);
}

cudaError_t cudaDeviceSynchronize() {
  LockedMachine machine;
  for (const Stream* stream : machine->streams) {
    if (stream->device == current_device && stream->capture) {
      return spoil(*stream->capture);
    }
  }
  machine->activity.note_device(current_device);
  machine->wait_for_device(current_device);
  return cudaSuccess;
}

// PyTorch asks the driver only whether a context exists. One always does.

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&Machine::get());  // anything but null
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace cudasim
