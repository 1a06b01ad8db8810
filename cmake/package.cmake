# Installs the libraries, the headers and the files that find_package(kingpost) reads.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kingpost)
install(TARGETS kingpost kingpost-nccl EXPORT kingpost)
install(TARGETS kingpost-nccl-alias LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/kingpost)
install(DIRECTORY include/kingpost TYPE INCLUDE)
install(EXPORT kingpost NAMESPACE kingpost:: FILE kingpost-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(kingpost-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/kingpost-config-version.cmake DESTINATION ${package_dir})
