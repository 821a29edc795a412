cmake_minimum_required(VERSION 3.25...4.1)

# pyproject.toml holds the one copy of the version.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
file(STRINGS pyproject.toml fovea_version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" fovea_version "${fovea_version_line}")
project(fovea VERSION ${fovea_version} LANGUAGES CXX
  DESCRIPTION "Exact, 8-bit and sparse attention for video and image diffusion")

option(FOVEA_CUDA "Build GPU kernels if an architecture is named or a GPU is present" ON)
option(FOVEA_STRICT_KERNELS "Fail on a register spill or a serialised wgmma in a tuned kernel" OFF)
set(FOVEA_SM80_FLAGS "" CACHE STRING "More nvcc options for the sm80 loop")
option(FOVEA_PTX_ONLY "Keep only PTX, which tests an older GPU's code on a newer one" OFF)
option(FOVEA_BUILD_PYTHON "Build the extension module fovea._core" OFF)
option(FOVEA_BUILD_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(FOVEA_BUILD_EXAMPLES "Build the C++ examples" OFF)
option(FOVEA_INSTALL "Install the C++ library, headers and CMake package" ON)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)  # cmake/FoveaCuda.cmake sets CUDA's.
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror=switch>")

include(GNUInstallDirs)
include(cmake/FoveaArchitectures.cmake)
fovea_choose_architectures(fovea_GPU_ARCHITECTURES)
if(fovea_GPU_ARCHITECTURES)
  include(cmake/FoveaCuda.cmake)
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(fovea STATIC
  src/core/call.cpp
  src/core/check/device.cpp
  src/core/check/memory.cpp
  src/core/check/outputs.cpp
  src/core/check/tensors.cpp
  src/core/info.cpp
  src/core/parallel/schedule.cpp
  src/core/parallel/mesh.cpp
  src/core/parallel/scheme.cpp
  src/core/plan/backward.cpp
  src/core/plan/blocks.cpp
  src/core/plan/format.cpp
  src/core/plan/gpu_table.cpp
  src/core/plan/modifiers.cpp
  src/core/plan/plan.cpp
  src/core/plan/requests.cpp
  src/core/sparse/block_sparse.cpp
  src/core/sparse/clustered.cpp
  src/core/sparse/formula.cpp
  src/core/sparse/methods.cpp
  src/core/sparse/skip_softmax.cpp
  src/core/sparse/sla.cpp
  src/core/sparse/sol.cpp
  src/core/sparse/vsa.cpp
  src/core/stages.cpp
  src/ops/norm_rope/check.cpp)
add_library(fovea::fovea ALIAS fovea)
target_compile_features(fovea PUBLIC cxx_std_20)
target_include_directories(fovea
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_link_libraries(fovea PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
set_property(SOURCE src/core/info.cpp PROPERTY COMPILE_DEFINITIONS
  FOVEA_VERSION="${PROJECT_VERSION}"
  FOVEA_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

add_subdirectory(src/cpu)
if(fovea_GPU_ARCHITECTURES)
  target_link_libraries(fovea PRIVATE CUDA::cudart_static)
  add_subdirectory(src/cuda)
else()
  target_sources(fovea PRIVATE src/cuda_absent.cpp)
endif()

if(FOVEA_INSTALL)
  include(cmake/FoveaInstall.cmake)
endif()
if(FOVEA_BUILD_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(FOVEA_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(FOVEA_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
