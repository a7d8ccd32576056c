# The GPU's kernels, where nvcc is found. They become one image inside the library, which links nothing of CUDA.
option(SLUICE_CUDA "Build the GPU's kernels if nvcc is found" ON)
set(architectures "75;80;90;120")
if(DEFINED ENV{CUDAARCHS})
    set(architectures "$ENV{CUDAARCHS}")
endif()
set(SLUICE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING
    "The GPUs to build for, spelled as for CMAKE_CUDA_ARCHITECTURES. All others from Turing on get PTX")

if(SLUICE_CUDA AND NOT SLUICE_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
    find_package(CUDAToolkit 11.8 QUIET)
endif()
if(NOT CUDAToolkit_FOUND)
    message(STATUS "Building without CUDA")
    return()
endif()

execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")
set(present "")
if(SLUICE_CUDA_ARCHITECTURES STREQUAL "native")
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE present)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" present "${present}")
    string(REPLACE "." "" present "${present}")
endif()
include(${CMAKE_CURRENT_LIST_DIR}/gencode.cmake)
gencode_flags(cuda_flags "${SLUICE_CUDA_ARCHITECTURES}" "${known}" "${present}")
if(SLUICE_WERROR)
    list(APPEND cuda_flags -Werror=all-warnings)
endif()

# -fmad=false keeps nvcc from choosing where to round, as -ffp-contract=off does on the CPU.
set(kernel_image ${PROJECT_BINARY_DIR}/kernels.fatbin)
set(cuda_folder ${PROJECT_SOURCE_DIR}/src/backend/cuda)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${cuda_folder}/kernels/*)
list(APPEND kernel_sources ${cuda_folder}/arguments.h ${PROJECT_SOURCE_DIR}/src/base/dtype.h)
foreach(name activations attention experts recurrence rows selection streams)
    list(APPEND kernel_sources ${PROJECT_SOURCE_DIR}/src/backend/${name}.h)
endforeach()
add_custom_command(
    OUTPUT ${kernel_image}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++17 -fmad=false --threads 0 -Xfatbin=-compress-all
            ${cuda_flags} -I${PROJECT_SOURCE_DIR}/src ${cuda_folder}/kernels/kernels.cu -o ${kernel_image}
    DEPENDS ${kernel_sources}
    COMMENT "Building the GPU's kernels for ${SLUICE_CUDA_ARCHITECTURES}"
    VERBATIM)
target_sources(sluice PRIVATE ${kernel_image})
set_source_files_properties(${cuda_folder}/driver.c PROPERTIES
    OBJECT_DEPENDS ${kernel_image}
    COMPILE_DEFINITIONS SLUICE_CUDA_IMAGE="${kernel_image}")
foreach(folder ${CUDAToolkit_INCLUDE_DIRS})
    set_property(SOURCE ${cuda_folder}/driver.c APPEND PROPERTY COMPILE_OPTIONS -idirafter${folder})
endforeach()
target_link_libraries(sluice PUBLIC ${CMAKE_DL_LIBS})
