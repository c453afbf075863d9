cmake_minimum_required(VERSION 3.24)
project(gpucomm_bench LANGUAGES CXX)

find_package(gpucomm REQUIRED)
add_executable(gpucomm_bench data_parallel.cpp)
target_link_libraries(gpucomm_bench PRIVATE gpucomm::gpucomm)
# libtorch's data_parallel.h includes CUDA's headers, which lie beside the torch wheel.
target_include_directories(gpucomm_bench SYSTEM PRIVATE "${GPUCOMM_TORCH_ROOT}/../nvidia/cu13/include")
target_link_libraries(gpucomm_bench PRIVATE "${GPUCOMM_TORCH_ROOT}/lib/libc10_cuda.so")
