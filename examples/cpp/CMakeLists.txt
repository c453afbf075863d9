cmake_minimum_required(VERSION 3.24)
project(spirals LANGUAGES CXX)

find_package(gpucomm REQUIRED)
add_executable(spirals spirals.cpp)
target_link_libraries(spirals PRIVATE gpucomm::gpucomm)
