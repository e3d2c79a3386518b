# opgen generate rms_norm -o examples/c/kernels --c x=f32 weight=f32 feature=8
# cmake -S examples/c -B build/c && cmake --build build/c && build/c/normalize
cmake_minimum_required(VERSION 3.18)
set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "Machine code for these GPUs, and PTX for later ones")
project(normalize LANGUAGES C CUDA)
find_package(CUDAToolkit REQUIRED)

set(KERNELS "${CMAKE_CURRENT_SOURCE_DIR}/kernels" CACHE PATH "The generated package")
add_library(kernels STATIC "${KERNELS}/c/launchers.cu")
target_compile_features(kernels PRIVATE cuda_std_17)
target_compile_options(kernels PRIVATE --fmad=false)
target_include_directories(kernels PUBLIC "${KERNELS}/c" ${CUDAToolkit_INCLUDE_DIRS})

add_executable(normalize main.c)
target_link_libraries(normalize PRIVATE kernels)
