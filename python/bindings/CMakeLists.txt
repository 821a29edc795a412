# fovea._core. It links no part of PyTorch and uses Python's stable ABI, so one build serves every
# PyTorch version and every Python from 3.12. Python 3.10 and 3.11 get a build of their own.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_DOMAIN fovea NB_SUPPRESS_WARNINGS
  call.cpp convert.cpp module.cpp parallel.cpp)
target_link_libraries(_core PRIVATE fovea::fovea)
target_compile_definitions(_core PRIVATE FOVEA_PACKAGE_VERSION="${PROJECT_VERSION}")
# Keeps the static CUDA runtime's symbols apart from those of the runtime that PyTorch loads.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

# A step of the target itself, so that whatever builds the extension gets its type stub too.
add_custom_command(TARGET _core POST_BUILD
  COMMAND "${Python_EXECUTABLE}" -m nanobind.stubgen --quiet --module _core --output-file _core.pyi
  BYPRODUCTS _core.pyi)

install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_core.pyi" DESTINATION fovea COMPONENT python)
install(TARGETS _core LIBRARY DESTINATION fovea COMPONENT python)
