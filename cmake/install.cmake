# What `cmake --install` puts where. Nothing that is installed names the prefix, so the tree can be moved.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# In a wheel, the library lies in the Python package, and the rest goes where the environment keeps such things.
if(SKBUILD)
    set(CMAKE_INSTALL_BINDIR ${SKBUILD_SCRIPTS_DIR})
    set(CMAKE_INSTALL_DATADIR ${SKBUILD_DATA_DIR}/share)
    set(CMAKE_INSTALL_MANDIR ${SKBUILD_DATA_DIR}/share/man)
endif()

# All that has to be built first.
add_custom_target(installed ALL)
add_dependencies(installed sluice-cli sluice-shared)

install(TARGETS sluice-cli)

# install_printed(FOLDER NAME ARGUMENT...): a file that the program prints.
function(install_printed folder name)
    set(file ${PROJECT_BINARY_DIR}/printed/${name})
    add_custom_command(OUTPUT ${file} DEPENDS sluice-cli VERBATIM
                       COMMAND sluice-cli ${ARGN} > ${file}.part
                       COMMAND ${CMAKE_COMMAND} -E rename ${file}.part ${file})
    target_sources(installed PRIVATE ${file})
    install(FILES ${file} DESTINATION ${folder})
endfunction()

if(NOT CMAKE_CROSSCOMPILING)
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/printed)
    install_printed(${CMAKE_INSTALL_MANDIR}/man1 sluice.1 help --man)
    install_printed(${CMAKE_INSTALL_DATADIR}/bash-completion/completions sluice completion bash)
    install_printed(${CMAKE_INSTALL_DATADIR}/zsh/site-functions _sluice completion zsh)
    install_printed(${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d sluice.fish completion fish)
endif()

if(SKBUILD)
    install(TARGETS sluice-shared DESTINATION sluice)
    return()
endif()

install(TARGETS sluice-shared EXPORT sluice INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES README.md CHANGELOG.md SECURITY.md LICENSE TYPE DOC)
install(DIRECTORY docs examples TYPE DOC PATTERN __pycache__ EXCLUDE)

write_basic_package_version_file(sluice-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT sluice NAMESPACE sluice:: FILE sluice-config.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/sluice)
install(FILES ${PROJECT_BINARY_DIR}/sluice-config-version.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/sluice)

file(RELATIVE_PATH pkgconfig_to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/sluice.pc.in sluice.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/sluice.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The Debian package, which `cpack` makes.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Sluice project")
set(CPACK_PACKAGE_DESCRIPTION "It streams GGUF, safetensors and MLX weights from disk, in place, within a memory
budget. This package has the program, the C library and its header.")
set(CPACK_STRIP_FILES ON)
set(CPACK_PRE_BUILD_SCRIPTS ${PROJECT_SOURCE_DIR}/cmake/debian.cmake)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
include(CPack)
