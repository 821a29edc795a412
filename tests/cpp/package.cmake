# Installs the library, moves it, then builds and runs the examples as a project of their own.
cmake_minimum_required(VERSION 3.25)

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${WORK})
run(${CMAKE_COMMAND} --install ${BUILD} --config ${CONFIG} --prefix ${WORK}/installed)
file(RENAME ${WORK}/installed ${WORK}/moved)

set(toolkit "")
if(CUDA_BIN)
  set(toolkit -DCUDAToolkit_ROOT=${CUDA_BIN}/..)
endif()
run(${CMAKE_COMMAND} -S ${SOURCE}/examples -B ${WORK}/examples -G ${GENERATOR}
  -DCMAKE_CXX_COMPILER=${CXX} -DCMAKE_CXX_FLAGS=${CXX_FLAGS} -DCMAKE_PREFIX_PATH=${WORK}/moved
  ${toolkit})
run(${CMAKE_COMMAND} --build ${WORK}/examples)
run(${WORK}/examples/attention_cpu)
if(CUDA_BIN AND NOT EXISTS ${WORK}/examples/attention_cuda)
  message(FATAL_ERROR "the package has GPU kernels, but the CUDA example was not built")
endif()
