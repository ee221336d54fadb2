pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
bevatron_layer(checkpoint USES comm data models optim LINKS PkgConfig::xxhash)
