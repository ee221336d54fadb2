bevatron_layer(cli USES train)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report/page.html)
file(READ report/page.html page)
file(CONFIGURE OUTPUT report_page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
set_source_files_properties(report/page.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS BEVATRON_VERSION="${PROJECT_VERSION}")
