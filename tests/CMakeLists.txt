find_package(GTest REQUIRED)

# Tests spend their time in the library, so optimising them would only slow the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O0")

set(seconds_allowed 1200)
if(CMAKE_BUILD_TYPE STREQUAL Sanitize)
  set(seconds_allowed 7200)
endif()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC bevatron_comm GTest::gtest_main)
target_precompile_headers(test_support PRIVATE ${BEVATRON_COMMON_HEADERS} <gtest/gtest.h>)
bevatron_join_files(test_support)
set_source_files_properties(support/files.cpp PROPERTIES COMPILE_DEFINITIONS
  "BEVATRON_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";BEVATRON_EXECUTABLE=\"${PROJECT_BINARY_DIR}/bevatron\"")

# One test program per folder: tests/LAYER tests src/LAYER, tests/e2e drives the executable.
foreach(folder IN LISTS BEVATRON_LAYERS ITEMS e2e)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/tests/backend/cuda/")
  if(NOT sources)
    continue()
  endif()
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE test_support)
  target_precompile_headers(${folder}_tests REUSE_FROM test_support)
  bevatron_join_files(${folder}_tests)
  if(folder STREQUAL checkpoint)  # Its tests open checkpoints of every format.
    target_link_libraries(checkpoint_tests PRIVATE bevatron_formats)
  elseif(folder STREQUAL e2e)
    target_link_libraries(e2e_tests PRIVATE bevatron::bevatron)
    add_dependencies(e2e_tests bevatron)
  else()
    target_link_libraries(${folder}_tests PRIVATE bevatron_${folder})
  endif()
  add_test(NAME ${folder} COMMAND ${folder}_tests --gtest_brief=1)
  set_tests_properties(${folder} PROPERTIES TIMEOUT ${seconds_allowed})
endforeach()
set_tests_properties(e2e PROPERTIES COST 1000)  # The longest starts first.

# Our declarations of NCCL's interface are compared with NVIDIA's, where the toolkit has them.
find_path(BEVATRON_NCCL_HEADERS nccl.h PATHS /usr/local/cuda/include)
find_path(BEVATRON_CUDA_HEADERS cuda_runtime.h PATHS /usr/local/cuda/include)
if(BEVATRON_NCCL_HEADERS AND BEVATRON_CUDA_HEADERS)
  set_source_files_properties(comm/nccl_api_test.cpp PROPERTIES
    INCLUDE_DIRECTORIES "${BEVATRON_NCCL_HEADERS};${BEVATRON_CUDA_HEADERS}")
endif()

add_executable(print_rows oracles/print_rows.cpp)
target_link_libraries(print_rows PRIVATE bevatron_data)

add_subdirectory(fuzz)

if(BEVATRON_WITH_CUDA)
  add_subdirectory(backend/cuda)
endif()
