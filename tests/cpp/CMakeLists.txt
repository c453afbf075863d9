cmake_minimum_required(VERSION 3.24)
project(gpucomm_tests LANGUAGES CXX)

find_package(gpucomm REQUIRED)
include(FetchContent)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.17.0 FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

add_executable(gpucomm_tests main.cpp primitives.cpp data_parallel.cpp script.cpp)
set_target_properties(gpucomm_tests PROPERTIES UNITY_BUILD ON)
target_link_libraries(gpucomm_tests PRIVATE gpucomm::gpucomm GTest::gtest)
