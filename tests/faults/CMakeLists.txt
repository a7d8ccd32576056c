# The linker sends the library's calls to the wrappers in injection.c, so the library has no hooks for this.
add_executable(test_faults test_faults.c injection.c)
target_include_directories(test_faults PRIVATE ../unit)
target_link_libraries(test_faults PRIVATE test_support)
add_test(NAME test_faults COMMAND test_faults)
set_tests_properties(test_faults PROPERTIES COST 1) # it takes longest, so it starts first

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS injection.c)
file(STRINGS injection.c wrappers REGEX "^(WRAP|FAILS)\\(")
foreach(wrapper ${wrappers})
    string(REGEX MATCH "\\(([a-z0-9_]+)," _ "${wrapper}")
    target_link_options(test_faults PRIVATE LINKER:--wrap=${CMAKE_MATCH_1})
endforeach()
