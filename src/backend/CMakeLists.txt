pkg_check_modules(highway REQUIRED IMPORTED_TARGET libhwy)
bevatron_layer(backend USES ops LINKS PkgConfig::highway ${CMAKE_DL_LIBS})
# Highway includes this file once for each instruction set.
set_source_files_properties(cpu/kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# For Intel's bf16 units. Debian's CMake package of oneDNN would ask for OpenCL's headers.
set(onednn_libraries)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  find_path(BEVATRON_ONEDNN_HEADERS oneapi/dnnl/dnnl.hpp)
  find_library(BEVATRON_ONEDNN_LIBRARY dnnl)
  find_package(OpenMP COMPONENTS CXX)
  if(BEVATRON_ONEDNN_HEADERS AND BEVATRON_ONEDNN_LIBRARY AND OpenMP_CXX_FOUND)
    add_library(onednn UNKNOWN IMPORTED)
    set_target_properties(onednn PROPERTIES IMPORTED_LOCATION ${BEVATRON_ONEDNN_LIBRARY}
      INTERFACE_INCLUDE_DIRECTORIES ${BEVATRON_ONEDNN_HEADERS})
    set(onednn_libraries onednn OpenMP::OpenMP_CXX)
  else()
    message(STATUS "Without oneDNN and OpenMP, this build leaves Intel's bf16 units idle")
  endif()
endif()
bevatron_plugin(onednn SOURCE cpu/onednn/plugin.cpp LAYER backend LINKS ${onednn_libraries})

# cuda/ has its own rules, and one small file stands in for it where there is no toolkit.
get_target_property(sources bevatron_backend SOURCES)
list(FILTER sources EXCLUDE REGEX "/src/backend/cuda/")
set_target_properties(bevatron_backend PROPERTIES SOURCES "${sources}")
if(BEVATRON_WITH_CUDA)
  add_subdirectory(cuda)
else()
  target_sources(bevatron_backend PRIVATE cuda/absent.cpp)
endif()
