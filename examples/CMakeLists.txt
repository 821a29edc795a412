# A project that uses an installed fovea:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.25)
project(fovea_examples LANGUAGES CXX)

if(NOT TARGET fovea::fovea)
  find_package(fovea 0.1 REQUIRED)
endif()

add_executable(attention_cpu attention_cpu.cpp)
target_link_libraries(attention_cpu PRIVATE fovea::fovea)

if(fovea_GPU_ARCHITECTURES)
  add_executable(attention_cuda attention_cuda.cpp)
  target_link_libraries(attention_cuda PRIVATE fovea::fovea CUDA::cudart_static)
endif()
