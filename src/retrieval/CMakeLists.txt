pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
bevatron_layer(retrieval USES formats LINKS PkgConfig::utf8proc)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(faiss REQUIRED)
bevatron_plugin(faiss SOURCE index/faiss_plugin.cpp LAYER retrieval LINKS faiss OpenMP::OpenMP_CXX)
