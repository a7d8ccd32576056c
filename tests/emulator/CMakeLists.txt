# The program and the GPU's test again, with an emulator in the driver's place. An archive's member is left out when
# an object already defines its symbols.
enable_language(CXX)
add_library(emulator OBJECT driver.c fibers.cpp kernels.cpp)
target_include_directories(emulator PRIVATE ../../src ../../include)
target_compile_features(emulator PRIVATE cxx_std_17)
# The kernels read memory as whatever type suits, and their structs come from C.
set_source_files_properties(fibers.cpp kernels.cpp PROPERTIES COMPILE_OPTIONS
    "-g0;-fno-strict-aliasing;-fno-exceptions;-Wno-shadow;-Wno-missing-field-initializers")
get_target_property(options emulator COMPILE_OPTIONS)
list(FILTER options EXCLUDE REGEX prototypes)
set_target_properties(emulator PROPERTIES COMPILE_OPTIONS "${options}")

add_executable(sluice-emulated $<TARGET_OBJECTS:sluice-cli>)
get_target_property(libraries sluice-cli LINK_LIBRARIES)
target_link_libraries(sluice-emulated PRIVATE emulator ${libraries})
add_dependencies(sluice-emulated sluice-cli)
set_target_properties(sluice-emulated PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_executable(test_gpu_emulated $<TARGET_OBJECTS:test_gpu>)
target_link_libraries(test_gpu_emulated PRIVATE emulator test_support)
add_dependencies(test_gpu_emulated test_gpu)
add_test(NAME test_gpu_emulated COMMAND test_gpu_emulated)
