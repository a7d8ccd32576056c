cmake_minimum_required(VERSION 3.18)
project(sluice VERSION 0.1.0 LANGUAGES C)

option(SLUICE_TESTS "Build the C tests" OFF)
option(SLUICE_WERROR "Treat warnings as errors" OFF)
set(SLUICE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Contraction would let the compiler choose where to round, and the same bits depend on that.
add_compile_options(-Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes -ffp-contract=off
                    -fno-math-errno)
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64 SLUICE_VERSION="${PROJECT_VERSION}")
if(SLUICE_WERROR)
    add_compile_options(-Werror)
endif()
if(SLUICE_SANITIZE)
    add_compile_options(-fsanitize=${SLUICE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${SLUICE_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(DEPS REQUIRED IMPORTED_TARGET json-c libpcre2-8 libutf8proc libcurl libcrypto libxxhash)
pkg_check_modules(URING IMPORTED_TARGET liburing)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/cli/[^/]*$")
add_library(sluice STATIC ${library_sources})
target_include_directories(sluice PUBLIC include PRIVATE src)
target_link_libraries(sluice PUBLIC PkgConfig::DEPS Threads::Threads m)
if(URING_FOUND)
    target_compile_definitions(sluice PRIVATE SLUICE_URING)
    target_link_libraries(sluice PUBLIC PkgConfig::URING)
endif()

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(sluice-cli ${cli_sources})
set_target_properties(sluice-cli PROPERTIES OUTPUT_NAME sluice)
target_link_libraries(sluice-cli PRIVATE sluice)

if(SLUICE_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
