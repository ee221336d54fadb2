pkg_check_modules(highway REQUIRED IMPORTED_TARGET libhwy)
bevatron_layer(backend USES tensor LINKS PkgConfig::highway ${CMAKE_DL_LIBS})
# For the "omp simd" loop hints, which need no OpenMP runtime.
target_compile_options(bevatron_backend PRIVATE -fopenmp-simd)
