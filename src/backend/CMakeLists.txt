pkg_check_modules(highway REQUIRED IMPORTED_TARGET libhwy)
bevatron_layer(backend USES ops LINKS PkgConfig::highway ${CMAKE_DL_LIBS})
# Highway includes this file once for each instruction set.
set_source_files_properties(cpu/kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# cuda/ has its own rules, and one small file stands in for it where there is no toolkit.
get_target_property(sources bevatron_backend SOURCES)
list(FILTER sources EXCLUDE REGEX "/src/backend/cuda/")
set_target_properties(bevatron_backend PROPERTIES SOURCES "${sources}")
if(BEVATRON_WITH_CUDA)
  add_subdirectory(cuda)
else()
  target_sources(bevatron_backend PRIVATE cuda/absent.cpp)
endif()
