find_package(Gloo REQUIRED)
bevatron_layer(comm USES backend LINKS gloo)
# At -O2, g++ 12 vectorises only loops whose length it knows.
set_source_files_properties(gloo/reduce.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
