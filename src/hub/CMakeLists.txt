bevatron_layer(hub USES checkpoint)

pkg_check_modules(NETWORK_LIBRARIES REQUIRED IMPORTED_TARGET libcurl libcrypto)
bevatron_plugin(network SOURCE network_plugin.cpp LAYER hub LINKS PkgConfig::NETWORK_LIBRARIES)
