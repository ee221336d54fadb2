find_package(OpenMP REQUIRED)
pkg_check_modules(highway REQUIRED IMPORTED_TARGET libhwy)
bevatron_layer(backend USES tensor LINKS OpenMP::OpenMP_CXX PkgConfig::highway)
