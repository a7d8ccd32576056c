# The shared library. It is made of the static one's objects, and exports only the sl_ names.

add_library(sluice-shared SHARED $<TARGET_OBJECTS:sluice>)
target_link_libraries(sluice-shared PRIVATE sluice)
target_include_directories(sluice-shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(sluice-shared PROPERTIES OUTPUT_NAME sluice EXPORT_NAME sluice)
# Raise SOVERSION whenever a public struct changes, since the library assumes its own header's layouts.
# A wheel cannot hold links, and only its own Python code loads its library.
if(NOT SKBUILD)
    set_target_properties(sluice-shared PROPERTIES SOVERSION 1)
endif()

if(APPLE)
    file(CONFIGURE OUTPUT exports CONTENT "_sl_*\n")
    target_link_options(sluice-shared PRIVATE LINKER:-exported_symbols_list,${PROJECT_BINARY_DIR}/exports)
else()
    file(CONFIGURE OUTPUT exports CONTENT "{ global: sl_*; local: *; };\n")
    target_link_options(sluice-shared PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/exports)
endif()
