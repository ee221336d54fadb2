find_package(Gloo REQUIRED)
bevatron_layer(comm USES tensor LINKS gloo)
# The compiler vectorises the reduction loops, once it may evaluate both sides of a branch.
set_source_files_properties(gloo/reduce.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
