find_package(ZLIB REQUIRED)
bevatron_layer(formats USES checkpoint LINKS ZLIB::ZLIB)
