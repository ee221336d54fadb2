pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
find_package(ZLIB REQUIRED)
bevatron_layer(checkpoint USES comm data models optim LINKS PkgConfig::xxhash ZLIB::ZLIB)
