set(loop_units
  sm90/units/bf16.cu
  sm90/units/fp16.cu
  sm90/units/fp8.cu
  sm90/units/fp8_fp16.cu
  sm90/units/int8.cu
  sm90/units/int8_fp16.cu)

add_library(fovea_cuda OBJECT
  ${loop_units}
  engine.cpp
  finish/merge.cu
  prepare/copy.cu
  prepare/header.cu
  prepare/pool.cu
  prepare/quantize_kv.cu
  prepare/quantize_q.cu
  prepare/summarize.cu
  prepared.cpp
  route/keys.cu
  route/patterns.cu
  route/select.cu
  route/slots.cu
  routed.cpp
  runtime.cpp
  sm90/attend.cpp
  sm90/tensor_map.cpp
  sparse.cpp)
target_include_directories(fovea_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(fovea_cuda SYSTEM PRIVATE ${FOVEA_CUTLASS_INCLUDE_DIR})
target_link_libraries(fovea_cuda PRIVATE CUDA::cudart_static)

# No --use_fast_math: the softmax without exponentials computes with denormal numbers.
set_property(TARGET fovea_cuda PROPERTY CUDA_ARCHITECTURES OFF)
target_compile_options(fovea_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a$<COMMA>code=sm_90a;--expt-relaxed-constexpr>")

if(FOVEA_STRICT_KERNELS)
  set_property(TARGET fovea_cuda PROPERTY CUDA_COMPILER_LAUNCHER
    bash ${CMAKE_CURRENT_SOURCE_DIR}/strict_nvcc.sh)
endif()

target_sources(fovea PRIVATE $<TARGET_OBJECTS:fovea_cuda>)
