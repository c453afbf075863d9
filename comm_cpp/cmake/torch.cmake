# Defines gpucomm::torch for the libtorch in GPUCOMM_TORCH_ROOT. find_package(Torch) is of no use
# here, since for a CUDA build it demands a whole CUDA toolkit.
if(TARGET gpucomm::torch)
  return()
endif()

set(_lib "${GPUCOMM_TORCH_ROOT}/lib")
if(NOT EXISTS "${_lib}/libtorch_cpu.so")
  message(FATAL_ERROR "gpucomm: GPUCOMM_TORCH_ROOT is '${GPUCOMM_TORCH_ROOT}', but must be "
                      "libtorch's folder, which holds lib/libtorch_cpu.so")
endif()

find_package(Threads REQUIRED)
add_library(gpucomm::torch INTERFACE IMPORTED)
target_include_directories(gpucomm::torch INTERFACE
  "${GPUCOMM_TORCH_ROOT}/include" "${GPUCOMM_TORCH_ROOT}/include/torch/csrc/api/include")
target_compile_features(gpucomm::torch INTERFACE cxx_std_20)
target_link_libraries(gpucomm::torch INTERFACE
  "${_lib}/libtorch_cpu.so" "${_lib}/libc10.so" Threads::Threads ${CMAKE_DL_LIBS})
if(EXISTS "${_lib}/libtorch_cuda.so")
  # It registers its kernels when it is loaded, and no symbol of it is named.
  target_link_libraries(gpucomm::torch INTERFACE
    "-Wl,--push-state,--no-as-needed" "${_lib}/libtorch_cuda.so" "-Wl,--pop-state")
endif()
