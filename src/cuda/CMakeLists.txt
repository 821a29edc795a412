function(fovea_cuda_objects name options)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${name} SYSTEM PRIVATE ${FOVEA_CUTLASS_INCLUDE_DIR})
  target_link_libraries(${name} PRIVATE CUDA::cudart_static)
  set_property(TARGET ${name} PROPERTY CUDA_ARCHITECTURES OFF)
  foreach(option IN LISTS options ITEMS --expt-relaxed-constexpr -Xfatbin=-compress-all)
    target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${option}>")
  endforeach()
  if(FOVEA_STRICT_KERNELS AND NOT name MATCHES sm80)  # That loop may spill.
    set_property(TARGET ${name} PROPERTY CUDA_COMPILER_LAUNCHER
      bash ${CMAKE_CURRENT_SOURCE_DIR}/strict_nvcc.sh)
  endif()
  target_sources(fovea PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# A family's launch.cu is compiled once for each number format, so that they build side by side.
function(fovea_family family options)
  fovea_cuda_objects(fovea_${family} "${options}" ${family}/attend.cpp ${ARGN})
  foreach(numbers Bf16 Fp16 Int8Fp8 Fp8Fp8 Int8Fp16 Fp8Fp16)
    fovea_cuda_objects(fovea_${family}_${numbers} "${options}" ${family}/launch.cu)
    target_compile_definitions(fovea_${family}_${numbers} PRIVATE FOVEA_NUMBERS=k${numbers})
    add_dependencies(fovea_${family} fovea_${family}_${numbers})
  endforeach()
endfunction()

# PTX serves later GPUs. That of Hopper, or of the newest architecture before it, serves the most.
set(binaries ${fovea_GPU_ARCHITECTURES})
list(SORT binaries COMPARE NATURAL)
list(GET binaries 0 portable)
foreach(architecture IN LISTS binaries)
  if(architecture LESS_EQUAL 90)
    set(portable ${architecture})
  endif()
endforeach()
if(FOVEA_PTX_ONLY)
  set(binaries "")
endif()
set(codes "-gencode=arch=compute_${portable}$<COMMA>code=compute_${portable}")
foreach(architecture IN LISTS binaries)
  list(APPEND codes "-gencode=arch=compute_${architecture}$<COMMA>code=sm_${architecture}")
endforeach()

set(sm80_options ${codes} ${FOVEA_SM80_FLAGS})
fovea_family(sm80 "${sm80_options}")

fovea_cuda_objects(fovea_cuda "${codes};-Xcompiler=-Werror=switch"
  ../ops/norm_rope/cuda.cu
  ../ops/norm_rope/cuda_backward.cu
  backward/backward.cpp
  backward/entries.cu
  backward/finish.cu
  backward/meetings.cu
  backward/pool.cu
  backward/prepare.cu
  backward/workspace.cpp
  division.cpp
  engine.cpp
  family.cpp
  finish/merge.cu
  order/basis.cu
  order/clusters.cpp
  order/features.cu
  order/moments.cu
  order/parts.cu
  order/tilt.cu
  order/tree.cu
  prepare/copy.cu
  prepare/header.cu
  prepare/keys.cu
  prepare/means.cu
  prepare/pool.cu
  prepare/quantize_kv.cu
  prepare/quantize_q.cu
  prepare/slots.cu
  prepare/summarize.cu
  prepared.cpp
  route/clustered.cu
  route/itinerary.cu
  route/mask.cu
  route/orders.cu
  route/patterns.cu
  route/requests.cu
  route/sol.cu
  route/top.cu
  routed.cpp
  runtime.cpp
  sparse.cpp)
set(has_sm90 0)
if(90 IN_LIST binaries)
  set(has_sm90 1)
endif()
list(JOIN binaries "," binary_list)
set_property(SOURCE engine.cpp PROPERTY COMPILE_DEFINITIONS
  "FOVEA_BINARIES=${binary_list}" FOVEA_PORTABLE=${portable} FOVEA_SM90=${has_sm90})

if(has_sm90)
  fovea_family(sm90 "-gencode=arch=compute_90a$<COMMA>code=sm_90a"
    sm90/backward/launch.cu sm90/tensor_map.cpp)
endif()
