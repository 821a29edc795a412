# An object library, so that the flags below reach these files alone.
add_library(fovea_cpu OBJECT
  ../ops/norm_rope/cpu.cpp
  attend/attend.cpp
  attend/query_tile.cpp
  backward/backward.cpp
  backward/coarse.cpp
  backward/sums.cpp
  engine.cpp
  finish/merge.cpp
  kernels/portable.cpp
  order/basis.cpp
  order/clusters.cpp
  order/features.cpp
  order/tilt.cpp
  order/tree.cpp
  order/write.cpp
  prepare/pool.cpp
  prepare/prepare.cpp
  prepare/slots.cpp
  route/clustered.cpp
  route/pattern.cpp
  route/route.cpp
  route/sol.cpp
  route/top.cpp
  rows.cpp)
target_include_directories(fovea_cpu PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fovea_cpu PRIVATE OpenMP::OpenMP_CXX)
# Rounding by adding a large number, and the handling of NaN, need IEEE arithmetic as written.
target_compile_options(fovea_cpu PRIVATE
  -fno-fast-math -fno-math-errno -fno-trapping-math $<$<NOT:$<CONFIG:Debug>>:-O3>)

function(fovea_add_cpu_kernel name)
  target_sources(fovea_cpu PRIVATE kernels/${name}.cpp)
  set_property(SOURCE kernels/${name}.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=fast ${ARGN})
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef FOVEA_X86_64)
if(FOVEA_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  fovea_add_cpu_kernel(avx2 ${avx2})
  fovea_add_cpu_kernel(avx512 ${avx512})
  fovea_add_cpu_kernel(avx512_vnni ${avx512} -mavx512vnni)
  fovea_add_cpu_kernel(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
endif()

target_sources(fovea PRIVATE $<TARGET_OBJECTS:fovea_cpu>)
