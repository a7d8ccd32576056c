# Builds the files of web/ into the library, as the table that src/server/admin/page.h declares. It is made while
# configuring, so that the linter finds it before any build.
function(embed_web output)
    file(GLOB paths CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/web/*.html" "${PROJECT_SOURCE_DIR}/web/*.css"
         "${PROJECT_SOURCE_DIR}/web/*.js" "${PROJECT_SOURCE_DIR}/web/*.svg")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
    set(rows "")
    foreach(path IN LISTS paths)
        get_filename_component(name "${path}" NAME)
        file(READ "${path}" hex HEX)
        string(REGEX REPLACE "(..)" "\\\\x\\1" text "${hex}")
        string(APPEND rows "    {\"${name}\", \"${text}\"},\n")
    endforeach()
    file(CONFIGURE OUTPUT "${output}" @ONLY
         CONTENT "#include \"server/admin/page.h\"\n\nconst struct page_file page_files[] = {\n@rows@    {0},\n};\n")
endfunction()

embed_web("${PROJECT_BINARY_DIR}/page_files.c")
list(APPEND library_sources "${PROJECT_BINARY_DIR}/page_files.c")
