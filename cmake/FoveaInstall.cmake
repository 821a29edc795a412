# Installs the library and its headers for find_package(fovea).

include(CMakePackageConfigHelpers)
set(fovea_config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fovea)

install(TARGETS fovea EXPORT foveaTargets)
install(DIRECTORY include/fovea TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT foveaTargets NAMESPACE fovea:: DESTINATION ${fovea_config_dir})

configure_package_config_file(cmake/foveaConfig.cmake.in foveaConfig.cmake
  INSTALL_DESTINATION ${fovea_config_dir})
write_basic_package_version_file(foveaConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/foveaConfig.cmake ${PROJECT_BINARY_DIR}/foveaConfigVersion.cmake
  DESTINATION ${fovea_config_dir})
