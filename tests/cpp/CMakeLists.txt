find_package(GTest QUIET)
if(NOT GTest_FOUND)
  message(STATUS "fovea: GoogleTest is not installed, so it is fetched. To use the system's, "
                 "install libgtest-dev (Debian, Ubuntu) or gtest-devel (Fedora).")
  include(FetchContent)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest SYSTEM
    GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(fovea_tests ${sources})
target_include_directories(fovea_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fovea_tests PRIVATE fovea::fovea GTest::gtest_main OpenMP::OpenMP_CXX)
# The GPU's schedule, key walks and choice of kernel also run on the host, in a build without CUDA.
if(NOT fovea_GPU_ARCHITECTURES)
  target_sources(fovea_tests PRIVATE ../../src/cuda/division.cpp ../../src/cuda/family.cpp)
endif()
set_property(SOURCE gpu_legs_test.cpp gpu_schedule_test.cpp gpu_walk_test.cpp
  PROPERTY COMPILE_OPTIONS
  -Wno-unknown-pragmas -Wno-missing-field-initializers -Wno-sign-compare)
gtest_discover_tests(fovea_tests DISCOVERY_MODE PRE_TEST)

add_test(NAME Build.ChoosesArchitectures COMMAND ${CMAKE_COMMAND}
  -DSOURCE=${PROJECT_SOURCE_DIR} -DWORK=${CMAKE_CURRENT_BINARY_DIR}/architectures
  -P ${CMAKE_CURRENT_SOURCE_DIR}/architectures.cmake)

if(FOVEA_INSTALL)
  add_test(NAME Package.BuildsTheExamples COMMAND ${CMAKE_COMMAND}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR} -DCONFIG=$<CONFIG>
    -DWORK=${CMAKE_CURRENT_BINARY_DIR}/package -DGENERATOR=${CMAKE_GENERATOR}
    -DCXX=${CMAKE_CXX_COMPILER} "-DCXX_FLAGS=${CMAKE_CXX_FLAGS}" -DCUDA_BIN=${CUDAToolkit_BIN_DIR}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/package.cmake)
endif()

if(TARGET attention_cuda)
  add_test(NAME Examples.RunOnTheGpu COMMAND attention_cuda)
  set_tests_properties(Examples.RunOnTheGpu PROPERTIES SKIP_RETURN_CODE 77)
endif()
