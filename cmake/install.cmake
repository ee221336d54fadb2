# `cmake --install` has two components: "program", and "library" with its CMake package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The first folder has the installed plug-ins and the tarball's libraries, and the second the build
# tree's plug-ins. Unlike the newer RUNPATH, an RPATH also serves those libraries' own needs, and is
# searched before a cluster's LD_LIBRARY_PATH.
set(plugin_folder lib/bevatron)
set_target_properties(bevatron PROPERTIES
  INSTALL_RPATH "$ORIGIN/../${plugin_folder};$ORIGIN/${BEVATRON_PLUGIN_FOLDER}")
get_property(plugins GLOBAL PROPERTY BEVATRON_PLUGINS)
set_target_properties(${plugins} PROPERTIES INSTALL_RPATH $ORIGIN)
foreach(target IN LISTS plugins ITEMS bevatron)
  set_target_properties(${target} PROPERTIES
    INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()

function(bevatron_install_plugins)
  install(TARGETS ${plugins} LIBRARY DESTINATION ${plugin_folder})
  install(FILES ${BEVATRON_ARROW_FILES} DESTINATION ${plugin_folder})
  install(FILES ${BEVATRON_ARROW_LICENCES} DESTINATION ${plugin_folder}/licences/apache-arrow)
endfunction()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME program)
install(TARGETS bevatron)
bevatron_install_plugins()
install(FILES README.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})

function(bevatron_install_completion shell folder name)
  set(script ${PROJECT_BINARY_DIR}/completion.${shell})
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:bevatron>\" completion ${shell}
                                OUTPUT_FILE \"${script}\" COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${script} DESTINATION ${CMAKE_INSTALL_DATADIR}/${folder} RENAME ${name})
endfunction()
if(NOT CMAKE_CROSSCOMPILING)
  bevatron_install_completion(bash bash-completion/completions bevatron)
  bevatron_install_completion(zsh zsh/vendor-completions _bevatron)
  bevatron_install_completion(fish fish/vendor_completions.d bevatron.fish)
endif()

# The layers are installed as archives without their headers, so they are free to change.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/bevatron)
set(archive_folder ${CMAKE_INSTALL_LIBDIR}/bevatron)
set(archives ${BEVATRON_LAYERS} library)
list(REVERSE archives)
list(TRANSFORM archives PREPEND bevatron_)
install(TARGETS ${archives} ARCHIVE DESTINATION ${archive_folder})
bevatron_install_plugins()
install(FILES src/bevatron/bevatron.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/bevatron)

get_property(outside_libraries GLOBAL PROPERTY BEVATRON_OUTSIDE_LIBRARIES)
list(REMOVE_DUPLICATES outside_libraries)
set(header_folder ${CMAKE_INSTALL_INCLUDEDIR})
configure_package_config_file(cmake/package-config.cmake.in bevatron-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS archive_folder header_folder plugin_folder)
write_basic_package_version_file(bevatron-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/bevatron-config.cmake
              ${PROJECT_BINARY_DIR}/bevatron-config-version.cmake DESTINATION ${package_folder})
