# Looks for Apache Arrow, which reads Parquet, Arrow and CSV files: the system's, or else that of
# the pyarrow wheel, which needs no Python. Sets BEVATRON_ARROW_LIBRARIES if there is one, and
# BEVATRON_ARROW_FILES and BEVATRON_ARROW_LICENCES to what must be installed beside the plug-in.

option(BEVATRON_ARROW "Build the plug-in that reads Parquet, Arrow and CSV files" ON)
if(NOT BEVATRON_ARROW)
  return()
endif()

# A version in find_package would have to be of the same major release. An Arrow with ORC loads
# protobuf, which aborts beside the copy that Debian's SentencePiece exports.
find_package(Parquet CONFIG QUIET)
if(TARGET Parquet::parquet_shared AND Parquet_VERSION VERSION_GREATER_EQUAL 21 AND ARROW_CSV
   AND NOT ARROW_ORC)
  set(BEVATRON_ARROW_LIBRARIES Parquet::parquet_shared Arrow::arrow_shared)
  return()
endif()

# scripts/build installs the wheel into the cache folder, under the pinned version.
file(STRINGS ${PROJECT_SOURCE_DIR}/scripts/lib/arrow-requirements.txt wheel_pin REGEX "==")
string(REPLACE "==" "-" wheel_folder "${wheel_pin}")
find_path(BEVATRON_PYARROW include/parquet/arrow/reader.h
  HINTS $ENV{XDG_CACHE_HOME} $ENV{HOME}/.cache PATH_SUFFIXES bevatron/${wheel_folder}/pyarrow
  NO_DEFAULT_PATH DOC "The pyarrow folder of Apache's wheel")
if(NOT BEVATRON_PYARROW)
  message(WARNING "Parquet, Arrow and CSV files will be refused, since no Apache Arrow 21 or "
                  "later without ORC was found. Run scripts/build, or set BEVATRON_PYARROW.")
  return()
endif()

file(GLOB BEVATRON_ARROW_FILES
  ${BEVATRON_PYARROW}/libparquet.so.* ${BEVATRON_PYARROW}/libarrow.so.*)
file(GLOB BEVATRON_ARROW_LICENCES ${BEVATRON_PYARROW}-*.dist-info/licenses/*)
add_library(pyarrow INTERFACE IMPORTED)
target_include_directories(pyarrow INTERFACE ${BEVATRON_PYARROW}/include)
set(BEVATRON_ARROW_LIBRARIES pyarrow)
# The plug-in finds them beside itself, in the build tree as after installing.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${BEVATRON_PLUGIN_FOLDER})
foreach(library IN LISTS BEVATRON_ARROW_FILES)
  cmake_path(GET library FILENAME name)
  set(link ${PROJECT_BINARY_DIR}/${BEVATRON_PLUGIN_FOLDER}/${name})
  file(CREATE_LINK ${library} ${link} SYMBOLIC)
  target_link_libraries(pyarrow INTERFACE ${link})
endforeach()
