bevatron_layer(report USES base)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.html)
file(READ page.html page)
file(CONFIGURE OUTPUT report_page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
set_source_files_properties(page.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
