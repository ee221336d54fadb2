# Adds the CUDA backend to bevatron_backend. Only launch.cu is compiled by nvcc. The runtime is
# linked statically and the libraries are opened at run time, so the program starts without them.

add_library(bevatron_cuda_kernels OBJECT launch.cu)
target_link_libraries(bevatron_cuda_kernels PRIVATE bevatron_ops)
target_compile_definitions(bevatron_cuda_kernels PRIVATE FMT_USE_CONSTEXPR=1)  # Off under nvcc.
target_compile_options(bevatron_cuda_kernels PRIVATE
  --expt-relaxed-constexpr
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
  $<$<BOOL:${BEVATRON_WERROR}>:--Werror=all-warnings>)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(absent|cudnn|cudnn_loader)\\.cpp$")
add_library(bevatron_cuda OBJECT ${sources})
target_link_libraries(bevatron_cuda PRIVATE bevatron_ops CUDA::toolkit)
bevatron_compile_as_layer(bevatron_cuda)
target_sources(bevatron_backend PRIVATE
  $<TARGET_OBJECTS:bevatron_cuda> $<TARGET_OBJECTS:bevatron_cuda_kernels>)
target_link_libraries(bevatron_backend PRIVATE CUDA::cudart_static)

set(built_with "CUDA ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR}")
if(BEVATRON_WITH_CUDNN)
  string(APPEND built_with ", cuDNN")
  get_filename_component(cudnn_folder ${BEVATRON_CUDNN_LIBRARY} DIRECTORY)
  add_library(bevatron_cudnn OBJECT attention/cudnn.cpp attention/cudnn_loader.cpp)
  target_link_libraries(bevatron_cudnn PRIVATE bevatron_base CUDA::toolkit)
  target_include_directories(bevatron_cudnn SYSTEM PRIVATE
    ${BEVATRON_CUDNN_INCLUDE} ${BEVATRON_CUDNN_FRONTEND})
  target_compile_definitions(bevatron_cudnn PRIVATE
    CUDNN_FRONTEND_SKIP_JSON_LIB BEVATRON_CUDNN_LIBRARY_FOLDER="${cudnn_folder}")
  # The frontend only builds graphs, and optimising it fully would double its compile time.
  target_compile_options(bevatron_cudnn PRIVATE -Og)
  bevatron_set_warnings(bevatron_cudnn)
  target_sources(bevatron_backend PRIVATE $<TARGET_OBJECTS:bevatron_cudnn>)
endif()

string(REGEX REPLACE "([0-9]+[af]?)(-real|-virtual)?" "sm_\\1" targets "${CMAKE_CUDA_ARCHITECTURES}")
string(REPLACE ";" " " targets "${targets}")
set_source_files_properties(cuda_backend.cpp PROPERTIES COMPILE_DEFINITIONS
  "BEVATRON_CUDA_BUILD=\"${built_with}, ${targets}\";BEVATRON_WITH_CUDNN=$<BOOL:${BEVATRON_WITH_CUDNN}>")
set_source_files_properties(products/blas.cpp PROPERTIES COMPILE_DEFINITIONS
  "BEVATRON_CUDA_LIBRARY_FOLDER=\"${CUDAToolkit_LIBRARY_DIR}\"")
