# The GPU's kernels, where nvcc is found. They become one image inside the library, which links nothing of CUDA.
option(SLUICE_CUDA "Build the GPU's kernels if nvcc is found" ON)
set(architectures "75;80;90;120")
if(DEFINED ENV{CUDAARCHS})
    set(architectures "$ENV{CUDAARCHS}")
endif()
set(SLUICE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING
    "Compute capabilities to build for. Each serves its whole generation, and the last also later ones")

if(SLUICE_CUDA AND NOT SLUICE_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
    find_package(CUDAToolkit 11.8 QUIET)
endif()
if(NOT CUDAToolkit_FOUND)
    message(STATUS "Building without CUDA")
    return()
endif()

execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known_architectures)
foreach(architecture ${SLUICE_CUDA_ARCHITECTURES})
    if(known_architectures MATCHES "sm_${architecture}")
        list(APPEND cuda_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
        set(newest ${architecture})
    endif()
endforeach()
list(APPEND cuda_flags -gencode=arch=compute_${newest},code=compute_${newest})
if(SLUICE_WERROR)
    list(APPEND cuda_flags -Werror=all-warnings)
endif()

# As on the CPU, the same bits depend on the compiler not choosing where to round.
set(kernel_image ${PROJECT_BINARY_DIR}/kernels.fatbin)
set(cuda_folder ${PROJECT_SOURCE_DIR}/src/kernels/cuda)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${cuda_folder}/*.cu ${cuda_folder}/*.cuh)
list(APPEND kernel_sources ${cuda_folder}/arguments.h ${PROJECT_SOURCE_DIR}/src/base/dtype.h)
foreach(name activations attentions recurrences rows)
    list(APPEND kernel_sources ${PROJECT_SOURCE_DIR}/src/kernels/${name}.h)
endforeach()
add_custom_command(
    OUTPUT ${kernel_image}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++17 -fmad=false --threads 0 -Xfatbin=-compress-all
            ${cuda_flags} -I${PROJECT_SOURCE_DIR}/src ${cuda_folder}/kernels.cu -o ${kernel_image}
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
