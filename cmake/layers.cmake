function(bevatron_set_warnings target)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wshadow -Wnon-virtual-dtor -Woverloaded-virtual
    -Wno-missing-field-initializers  # Designated initializers leave out defaults on purpose.
    -Wno-restrict                    # g++ 12 misfires on std::string concatenation.
    $<$<BOOL:${BEVATRON_WERROR}>:-Werror>)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
    target_compile_options(${target} PRIVATE -Wno-psabi)  # Notes on how g++ 9 passed pairs.
  endif()
endfunction()

# Parsing the standard library is over half of the build, so all layers share one precompiled copy.
set(BEVATRON_COMMON_HEADERS
    <algorithm> <array> <chrono> <cmath> <filesystem> <functional> <map> <memory> <optional> <span>
    <string> <thread> <vector> <fmt/core.h>)

# Compiles the target's files by folder, so that each template is instantiated once a folder. Hence
# a file's private names must be unique in its folder. Files with options of their own stay apart.
function(bevatron_join_files target)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${BEVATRON_JOIN_FILES} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# The options, warnings and precompiled header of the product's own C++.
function(bevatron_compile_as_layer target)
  # Sample order and schedules must round as Python's do, also where the base ISA has FMA.
  target_compile_options(${target} PRIVATE -ffp-contract=off)
  # For "omp simd" hints, which need no runtime. Clang wants it wherever a header is precompiled.
  target_compile_options(${target} PRIVATE -fopenmp-simd)
  bevatron_set_warnings(${target})
  bevatron_join_files(${target})
  if(target STREQUAL bevatron_base)
    target_precompile_headers(bevatron_base PRIVATE ${BEVATRON_COMMON_HEADERS})
  elseif(CMAKE_BUILD_TYPE STREQUAL Quick AND target MATCHES "^bevatron_(tensor|ops|backend)$")
    # That build type optimises only the arithmetic, which its precompiled header does not suit.
    target_compile_options(${target} PRIVATE -O2 -DNDEBUG)
  else()
    target_precompile_headers(${target} REUSE_FROM bevatron_base)
  endif()
endfunction()

# For files that Highway includes once for each instruction set. Unoptimised, they are very slow,
# and do not compile: a precompiled fmt leaves g++ 12 with __OPTIMIZE__, and so the wrong intrinsics.
function(bevatron_simd_files)
  set_source_files_properties(${ARGN} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  if(CMAKE_BUILD_TYPE MATCHES "^[Dd][Ee][Bb][Uu][Gg]$" OR CMAKE_CONFIGURATION_TYPES)
    set_source_files_properties(${ARGN} PROPERTIES
      COMPILE_OPTIONS $<$<CONFIG:Debug>:-Og> SKIP_PRECOMPILE_HEADERS ON)
  endif()
endfunction()

# Adds what a target links from outside the project, as files and linker flags, to the list that the
# installed CMake package passes on.
function(bevatron_note_outside_libraries target)
  get_target_property(items ${target} INTERFACE_LINK_LIBRARIES)
  list(TRANSFORM items REPLACE "^\\$<LINK_ONLY:(.*)>$" "\\1")
  list(FILTER items EXCLUDE REGEX "^bevatron_|^::@|^\\$<|-NOTFOUND$")
  foreach(item IN LISTS items)
    set(file ${item})
    if(TARGET ${item})
      get_target_property(file ${item} LOCATION)
    endif()
    if(file)
      set_property(GLOBAL APPEND PROPERTY BEVATRON_OUTSIDE_LIBRARIES ${file})
    endif()
    if(TARGET ${item})
      bevatron_note_outside_libraries(${item})
    endif()
  endforeach()
endfunction()

# bevatron_layer(NAME [USES layer...] [LINKS library...])
# Builds every .cpp file below the calling folder into the static library bevatron_NAME.
function(bevatron_layer name)
  cmake_parse_arguments(ARG "" "" "USES;LINKS" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  list(TRANSFORM ARG_USES PREPEND bevatron_)
  add_library(bevatron_${name} STATIC ${sources})
  target_include_directories(bevatron_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(bevatron_${name} PUBLIC ${ARG_USES} PRIVATE ${ARG_LINKS})
  bevatron_compile_as_layer(bevatron_${name})
  # At the end of the folder, whose imported targets cannot be seen from above.
  cmake_language(EVAL CODE
    "cmake_language(DEFER CALL bevatron_note_outside_libraries bevatron_${name})")
endfunction()

set(BEVATRON_PLUGIN_FOLDER plugins)  # In the build tree.

# bevatron_plugin(NAME SOURCE file... LAYER layer LINKS library...)
# Moves files of a layer into libbevatron_NAME.so, so that only the runs that open it load its
# libraries. The files may use no compiled code of ours. Programs find it through their RPATH.
# Without LINKS the files are left out, and there is no plug-in.
function(bevatron_plugin name)
  cmake_parse_arguments(ARG "" "LAYER" "SOURCE;LINKS" ${ARGN})
  set(plugin bevatron_${name})
  set(layer bevatron_${ARG_LAYER})
  set(folder ${PROJECT_BINARY_DIR}/${BEVATRON_PLUGIN_FOLDER})
  list(TRANSFORM ARG_SOURCE PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
  get_target_property(sources ${layer} SOURCES)
  list(REMOVE_ITEM sources ${ARG_SOURCE})
  set_target_properties(${layer} PROPERTIES SOURCES "${sources}")
  if(NOT ARG_LINKS)
    file(REMOVE ${folder}/lib${plugin}.so)
    return()
  endif()

  add_library(${plugin} MODULE ${ARG_SOURCE})
  # Its folder, name and entry point must not follow the defaults of a project that includes ours.
  set_target_properties(${plugin} PROPERTIES CXX_VISIBILITY_PRESET default)
  foreach(type IN LISTS CMAKE_CONFIGURATION_TYPES CMAKE_BUILD_TYPE)
    string(TOUPPER ${type} type)
    set_target_properties(${plugin} PROPERTIES
      LIBRARY_OUTPUT_DIRECTORY_${type} ${folder} ${type}_POSTFIX "")
  endforeach()
  set_target_properties(${plugin} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${folder} BUILD_RPATH_USE_ORIGIN ON)
  target_include_directories(${plugin} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${plugin} PRIVATE ${ARG_LINKS})
  bevatron_set_warnings(${plugin})
  set_property(GLOBAL APPEND PROPERTY BEVATRON_PLUGINS ${plugin})

  add_dependencies(${layer} ${plugin})
  target_link_directories(${layer} INTERFACE ${folder})
  # A sanitizer's dlopen would not search the program's RUNPATH.
  target_link_options(${layer} INTERFACE LINKER:--disable-new-dtags)
endfunction()
