bevatron_layer(cli USES launch plan report)
set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS BEVATRON_VERSION="${PROJECT_VERSION}")
