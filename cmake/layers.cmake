function(bevatron_set_warnings target)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wshadow -Wnon-virtual-dtor -Woverloaded-virtual
    -Wno-missing-field-initializers  # Designated initializers leave out defaults on purpose.
    -Wno-restrict                    # g++ 12 misfires on std::string concatenation.
    $<$<BOOL:${BEVATRON_WERROR}>:-Werror>)
endfunction()

# Parsing the standard library is over half of the build, so all layers share one precompiled copy.
set(BEVATRON_COMMON_HEADERS
    <algorithm> <array> <chrono> <cmath> <filesystem> <functional> <map> <memory> <optional> <span>
    <string> <thread> <vector> <fmt/core.h>)

# bevatron_layer(NAME [USES layer...] [LINKS library...])
# Builds every .cpp file below the calling folder into the static library bevatron_NAME.
function(bevatron_layer name)
  cmake_parse_arguments(ARG "" "" "USES;LINKS" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  list(TRANSFORM ARG_USES PREPEND bevatron_)
  add_library(bevatron_${name} STATIC ${sources})
  target_include_directories(bevatron_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(bevatron_${name} PUBLIC ${ARG_USES} PRIVATE ${ARG_LINKS})
  # Sample order and schedules must round as Python's do, also where the base ISA has FMA.
  target_compile_options(bevatron_${name} PRIVATE -ffp-contract=off)
  bevatron_set_warnings(bevatron_${name})
  if(name STREQUAL base)
    target_precompile_headers(bevatron_base PRIVATE ${BEVATRON_COMMON_HEADERS})
  else()
    target_precompile_headers(bevatron_${name} REUSE_FROM bevatron_base)
  endif()
endfunction()
