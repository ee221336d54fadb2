pkg_check_modules(KEY_LIBRARIES REQUIRED IMPORTED_TARGET libsodium)
bevatron_layer(serve USES infer LINKS PkgConfig::KEY_LIBRARIES)

pkg_check_modules(HTTP_LIBRARIES REQUIRED IMPORTED_TARGET cpp-httplib)
bevatron_plugin(http SOURCE http_plugin.cpp LAYER serve
  LINKS PkgConfig::HTTP_LIBRARIES)
