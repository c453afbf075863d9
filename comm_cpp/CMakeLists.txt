# The core as a library for libtorch users:
#   cmake -S comm_cpp -B build -DCMAKE_PREFIX_PATH=/path/to/libtorch
cmake_minimum_required(VERSION 3.24)
project(gpucomm LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_path(GPUCOMM_TORCH_ROOT lib/libtorch_cpu.so HINTS ${CMAKE_PREFIX_PATH} PATH_SUFFIXES ../..)
include(cmake/torch.cmake)

# As in _build.py, each folder is compiled as one: PyTorch's headers take longer than our code.
file(GLOB_RECURSE sources RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS src/*.cpp)
foreach(source IN LISTS sources)
  string(REGEX MATCH "^src/([a-z_]+/)?" folder "${source}")
  string(MAKE_C_IDENTIFIER "${folder}" unit)
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${unit}")
endforeach()

add_library(gpucomm SHARED ${sources})
add_library(gpucomm::gpucomm ALIAS gpucomm)
set_target_properties(gpucomm PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_MODE GROUP VISIBILITY_INLINES_HIDDEN ON INSTALL_RPATH_USE_LINK_PATH ON)
target_compile_options(gpucomm PRIVATE -fno-semantic-interposition)
target_include_directories(gpucomm PUBLIC include)
target_link_libraries(gpucomm PUBLIC gpucomm::torch)

set(GPUCOMM_LIBRARY [[${CMAKE_CURRENT_LIST_DIR}/../../libgpucomm.so]])
set(GPUCOMM_HEADERS [[${CMAKE_CURRENT_LIST_DIR}/../../../include]])
configure_file(cmake/gpucommConfig.cmake.in gpucommConfig.cmake @ONLY)
install(TARGETS gpucomm DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
install(FILES "${PROJECT_BINARY_DIR}/gpucommConfig.cmake" cmake/torch.cmake
        DESTINATION lib/cmake/gpucomm)
