file(GLOB target_sources CONFIGURE_DEPENDS targets/*.cpp)
add_library(fuzz_targets STATIC target.cpp ${target_sources})
target_include_directories(fuzz_targets PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzz_targets PUBLIC bevatron::bevatron)
bevatron_join_files(fuzz_targets)
set_source_files_properties(target.cpp PROPERTIES COMPILE_DEFINITIONS
  "BEVATRON_FIXTURES=\"${PROJECT_SOURCE_DIR}/tests/fixtures\"")

add_executable(fuzz_tests mutations_test.cpp)
target_link_libraries(fuzz_tests PRIVATE fuzz_targets test_support)
target_precompile_headers(fuzz_tests REUSE_FROM test_support)
add_test(NAME fuzz COMMAND fuzz_tests --gtest_brief=1)

# As the fuzz preset sets it.
if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-runtime-dir
    OUTPUT_VARIABLE runtime_folder OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_library(libfuzzer REQUIRED HINTS ${runtime_folder} ${runtime_folder}/../linux
    NAMES clang_rt.fuzzer_no_main clang_rt.fuzzer_no_main-${CMAKE_SYSTEM_PROCESSOR})
  add_executable(fuzzer fuzzer.cpp)
  target_link_libraries(fuzzer PRIVATE fuzz_targets ${libfuzzer})
endif()
