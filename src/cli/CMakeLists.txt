bevatron_layer(cli USES train)
set_source_files_properties(program.cpp PROPERTIES
  COMPILE_DEFINITIONS BEVATRON_VERSION="${PROJECT_VERSION}")
