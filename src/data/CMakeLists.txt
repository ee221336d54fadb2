find_package(simdjson REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(DATA_LIBRARIES REQUIRED IMPORTED_TARGET
  icu-uc libpcre2-8 libutf8proc libxxhash sentencepiece
  libarchive libhwy libjpeg libpng libwebp libwebpdemux yaml-cpp)
bevatron_layer(data USES tensor LINKS PkgConfig::DATA_LIBRARIES simdjson::simdjson ZLIB::ZLIB)
bevatron_simd_files(images/filter.cpp order/largest_lag.cpp)

bevatron_plugin(arrow SOURCE rows/arrow/batch_rows.cpp rows/arrow/library.cpp LAYER data
  LINKS ${BEVATRON_ARROW_LIBRARIES})
