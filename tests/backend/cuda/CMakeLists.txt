# The CUDA backend on the host, with its kernel bodies under the sanitizers.
add_executable(cuda_tests
  backend_test.cpp host_blas.cpp host_cudnn.cpp host_gpu.cpp host_kernels.cpp team_test.cpp
  training_test.cpp ../../train/rig.cpp)
target_link_libraries(cuda_tests PRIVATE test_support bevatron_train CUDA::toolkit)
target_precompile_headers(cuda_tests REUSE_FROM test_support)
set(kernel_options -Og -fno-strict-aliasing)
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  list(APPEND kernel_options -fsanitize=address,alignment -fno-sanitize-recover=all)
  target_link_options(cuda_tests PRIVATE -fsanitize=address,alignment)
endif()
set_source_files_properties(host_kernels.cpp PROPERTIES
  COMPILE_OPTIONS "${kernel_options}" SKIP_PRECOMPILE_HEADERS ON)
add_test(NAME cuda COMMAND cuda_tests --gtest_brief=1)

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
