# The stand-ins for cuBLASLt's and cuDNN's kernels.
add_library(host_libraries OBJECT host_blas.cpp host_cudnn.cpp)
target_link_libraries(host_libraries PUBLIC test_support bevatron_backend CUDA::toolkit)
target_compile_options(host_libraries PRIVATE -O1)

# The CUDA backend on the host, with its kernel bodies under the sanitizers.
add_executable(cuda_tests
  backend_test.cpp host_gpu.cpp host_kernels.cpp team_test.cpp training_test.cpp
  ../../train/rig.cpp)
target_link_libraries(cuda_tests PRIVATE host_libraries bevatron_train)
target_precompile_headers(cuda_tests REUSE_FROM test_support)
set(kernel_options -Og -fno-strict-aliasing)
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  list(APPEND kernel_options -fsanitize=address,alignment -fno-sanitize-recover=all)
  target_link_options(cuda_tests PRIVATE -fsanitize=address,alignment)
endif()
set_source_files_properties(host_kernels.cpp PROPERTIES
  COMPILE_OPTIONS "${kernel_options}" SKIP_PRECOMPILE_HEADERS ON)
add_test(NAME cuda COMMAND cuda_tests --gtest_brief=1)

# The stand-ins for the CUDA runtime and NCCL. They come before the libraries on the linker's line,
# which therefore leaves out cudart and nvcc's launch.cu. If it reports two definitions of
# cudaMalloc, the product calls a function that stand_ins/runtime.cpp still lacks.
file(GLOB stand_in_sources CONFIGURE_DEPENDS stand_ins/*.cpp)
add_library(stand_ins OBJECT ${stand_in_sources})
target_link_libraries(stand_ins PUBLIC host_libraries bevatron_comm)
target_sources(stand_ins INTERFACE $<TARGET_OBJECTS:host_libraries>)
target_compile_options(stand_ins PRIVATE -O1 -fno-strict-aliasing)
target_link_options(stand_ins INTERFACE
  LINKER:--wrap=dlopen,--wrap=_ZN8bevatron4cuda10open_cudnnEPv
  LINKER:--export-dynamic-symbol=nccl*,--export-dynamic-symbol=cublasLt*)
bevatron_set_warnings(stand_ins)
bevatron_join_files(stand_ins)
set_source_files_properties(stand_ins/grid.cpp stand_ins/launch_on_host.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(stand_ins/launch_on_host.cpp PROPERTIES COMPILE_OPTIONS -Wno-shadow)

add_executable(bevatron_on_stand_ins ${PROJECT_SOURCE_DIR}/src/main.cpp)
target_link_libraries(bevatron_on_stand_ins PRIVATE stand_ins bevatron::bevatron)

add_executable(stand_in_tests
  gpu_test.cpp program_test.cpp stand_ins_test.cpp ../../e2e/workspace.cpp)
target_link_libraries(stand_in_tests PRIVATE stand_ins)
target_precompile_headers(stand_in_tests REUSE_FROM test_support)
add_dependencies(stand_in_tests bevatron bevatron_on_stand_ins)
set_source_files_properties(program_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "BEVATRON_ON_STAND_INS=\"$<TARGET_FILE:bevatron_on_stand_ins>\";BEVATRON_WITH_CUDNN=$<BOOL:${BEVATRON_WITH_CUDNN}>")
add_test(NAME stand_ins COMMAND stand_in_tests --gtest_brief=1)
set_tests_properties(stand_ins PROPERTIES TIMEOUT ${seconds_allowed})

if(BEVATRON_WITH_CUDNN)
  # The frontend asks the runtime which GPU there is, and the test answers in its place.
  add_executable(cudnn_tests cudnn_test.cpp)
  target_link_libraries(cudnn_tests PRIVATE test_support bevatron_backend CUDA::toolkit)
  target_link_options(cudnn_tests PRIVATE
    LINKER:--wrap=cudaGetDevice,--wrap=cudaGetDeviceProperties,--wrap=cudaGetDeviceProperties_v2)
  add_library(mock_driver SHARED mock_driver.cpp)
  set_target_properties(mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
  add_dependencies(cudnn_tests mock_driver)
  target_compile_definitions(cudnn_tests PRIVATE BEVATRON_MOCK_DRIVER="$<TARGET_FILE:mock_driver>")
  target_precompile_headers(cudnn_tests REUSE_FROM test_support)
  add_test(NAME cudnn COMMAND cudnn_tests --gtest_brief=1)
endif()
