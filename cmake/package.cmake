# `cpack` makes a Debian package of the program. scripts/package runs it, and makes the other kinds.
set(CPACK_GENERATOR DEB)
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} bevatron program /)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The bevatron project" CACHE STRING "The .deb's Maintainer field")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Trainer for language models that runs Megatron's scripts")
set(CPACK_PACKAGE_DESCRIPTION
    "One native program that takes the flags, data, checkpoints and launch scripts\nof Megatron-LM.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# For Faiss, which dpkg-shlibdeps would give the slow reference BLAS.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libopenblas0-openmp | liblapack.so.3")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS openmpi-bin)
include(CPack)
