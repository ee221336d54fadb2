cmake_minimum_required(VERSION 3.22)
project(bevatron VERSION 0.2.0 LANGUAGES CXX)

option(BEVATRON_TESTS "Build the tests and benchmarks" OFF)
option(BEVATRON_WERROR "Treat compiler warnings in src/ as errors" OFF)
option(BEVATRON_JOIN_FILES "Compile each folder as one file, which shortens a clean build" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
# Hot loops are explicit SIMD, so -O3 would only cost build time.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
elseif(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  # The build type is the including project's. Where it has none, only our own code is optimised.
  string(PREPEND CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS_RELEASE} ")
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
include(cmake/cuda.cmake)
include(cmake/layers.cmake)
include(cmake/arrow.cmake)

# From the bottom up: a layer may include only those before it.
set(BEVATRON_LAYERS
    base tensor ops backend comm autograd params nn data objectives models optim pipeline checkpoint
    formats hub retrieval infer tasks serve train config plan launch report cli)
add_library(bevatron_library STATIC src/bevatron/bevatron.cpp)
add_library(bevatron::bevatron ALIAS bevatron_library)
foreach(layer IN LISTS BEVATRON_LAYERS)
  add_subdirectory(src/${layer})
  target_link_libraries(bevatron_library PUBLIC bevatron_${layer})
endforeach()
target_compile_features(bevatron_library INTERFACE cxx_std_17)
bevatron_set_warnings(bevatron_library)

add_executable(bevatron src/main.cpp)
target_link_libraries(bevatron PRIVATE bevatron::bevatron)
bevatron_set_warnings(bevatron)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
  include(cmake/package.cmake)
else()
  set_target_properties(bevatron PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

if(BEVATRON_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
