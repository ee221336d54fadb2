# Decides whether the CUDA backend is built: sets BEVATRON_WITH_CUDA and BEVATRON_WITH_CUDNN.

set(BEVATRON_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO where nvcc is found")
set_property(CACHE BEVATRON_CUDA PROPERTY STRINGS AUTO ON OFF)
set(BEVATRON_WITH_CUDA OFF)
set(BEVATRON_WITH_CUDNN OFF)
if(NOT BEVATRON_CUDA)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for Ampere and Hopper, and Hopper's PTX for the driver to compile on newer GPUs.
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "The GPUs to compile for")
endif()

find_package(CUDAToolkit 12.0 QUIET)
if(CUDAToolkit_FOUND AND NOT CMAKE_CUDA_COMPILER)
  # Whether nvcc works at all: it refuses a host compiler that is newer than itself.
  file(WRITE ${PROJECT_BINARY_DIR}/CMakeFiles/empty.cu "")
  execute_process(
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -E empty.cu
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/CMakeFiles
    RESULT_VARIABLE nvcc_failed OUTPUT_QUIET ERROR_VARIABLE nvcc_error)
  if(NOT nvcc_failed)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
endif()
if(NOT CUDAToolkit_FOUND OR NOT CMAKE_CUDA_COMPILER)
  if(NOT BEVATRON_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "BEVATRON_CUDA=${BEVATRON_CUDA} needs a working CUDA toolkit, 12.0 or "
                        "later; put its nvcc on PATH, or set CUDAToolkit_ROOT. ${nvcc_error}")
  elseif(CUDAToolkit_FOUND)
    message(WARNING "The CUDA backend is left out, since nvcc does not work: ${nvcc_error}")
  endif()
  return()
endif()

enable_language(CUDA)
set(BEVATRON_WITH_CUDA ON)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake knows it from 3.25.2 on.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# scripts/build installs the frontend's headers into the cache folder, under the pinned version.
file(STRINGS ${PROJECT_SOURCE_DIR}/scripts/lib/cudnn-requirements.txt frontend_pin REGEX "==")
string(REPLACE "==" "-" frontend_folder "${frontend_pin}")
find_path(BEVATRON_CUDNN_FRONTEND cudnn_frontend.h
  HINTS $ENV{XDG_CACHE_HOME} $ENV{HOME}/.cache PATH_SUFFIXES bevatron/${frontend_folder}/include
  NO_DEFAULT_PATH DOC "The folder with the headers of ${frontend_folder}")
find_path(BEVATRON_CUDNN_INCLUDE cudnn_graph.h
  HINTS $ENV{CUDNN_PATH}/include ${CUDAToolkit_INCLUDE_DIRS})
find_library(BEVATRON_CUDNN_LIBRARY NAMES cudnn libcudnn.so.9
  HINTS $ENV{CUDNN_PATH}/lib ${CUDAToolkit_LIBRARY_DIR})
if(BEVATRON_CUDNN_FRONTEND AND BEVATRON_CUDNN_INCLUDE AND BEVATRON_CUDNN_LIBRARY)
  set(BEVATRON_WITH_CUDNN ON)
elseif(BEVATRON_CUDNN_INCLUDE AND BEVATRON_CUDNN_LIBRARY)
  message(WARNING "Attention on a GPU will be slow, since the headers of ${frontend_folder} were "
                  "not found. Run scripts/build, or set BEVATRON_CUDNN_FRONTEND.")
else()
  message(WARNING "Attention on a GPU will be slow, since cuDNN 9 was not found. Install it, or "
                  "set CUDNN_PATH to the folder with its include and lib.")
endif()
