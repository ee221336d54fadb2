# Not find_package(faiss), which would link BLAS, LAPACK and OpenMP: see index/late_linking.cpp.
find_path(FAISS_INCLUDE_DIR faiss/Index.h REQUIRED)
find_library(FAISS_LIBRARY NAMES libfaiss.a faiss REQUIRED)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
bevatron_layer(retrieval USES formats LINKS ${FAISS_LIBRARY} PkgConfig::utf8proc)
target_include_directories(bevatron_retrieval SYSTEM PRIVATE ${FAISS_INCLUDE_DIR})
# Its macros, and its own declarations of BLAS and OpenMP, must reach no other file.
set_source_files_properties(index/late_linking.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
