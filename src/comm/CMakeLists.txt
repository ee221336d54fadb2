find_package(Gloo REQUIRED)
pkg_check_modules(sodium REQUIRED IMPORTED_TARGET libsodium)
bevatron_layer(comm USES backend LINKS gloo PkgConfig::sodium)
# At -O2, g++ 12 vectorises only loops whose length it knows.
set_source_files_properties(gloo/reduce.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
target_compile_options(bevatron_comm PRIVATE -idirafter${CMAKE_CURRENT_SOURCE_DIR}/gloo/missing)
