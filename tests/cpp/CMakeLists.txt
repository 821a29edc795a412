find_package(GTest QUIET)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "fovea: the C++ tests need GoogleTest. Install libgtest-dev (Debian, Ubuntu), "
                      "gtest-devel (Fedora) or gtest (conda-forge).")
endif()
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(fovea_tests ${sources})
target_include_directories(fovea_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fovea_tests PRIVATE fovea::fovea GTest::gtest_main OpenMP::OpenMP_CXX)
gtest_discover_tests(fovea_tests DISCOVERY_MODE PRE_TEST)
