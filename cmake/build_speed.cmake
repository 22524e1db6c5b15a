# Shortens the first build. tools/build.sh turns both of these on. Include it after all targets.

option(DEEPPIPE_PCH "Precompile library headers, which saves a second a file" OFF)
set(DEEPPIPE_CTEST_JOBS "" CACHE STRING "If set, ctest first builds the tests, with this many jobs")

if(DEEPPIPE_CTEST_JOBS)
  file(WRITE ${PROJECT_BINARY_DIR}/CTestCustom.cmake
    "set(CTEST_CUSTOM_PRE_TEST [[\"${CMAKE_COMMAND}\" --build . -j ${DEEPPIPE_CTEST_JOBS}]])\n")
endif()

if(NOT DEEPPIPE_PCH)
  return()
endif()

function(collect_targets folder result)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(child ${children})
    collect_targets(${child} inner)
    list(APPEND targets ${inner})
  endforeach()
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

# Precompiles `headers` once, for all the targets whose names match `pattern`.
function(share_headers name pattern)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "HEADERS;LINK;OPTIONS")
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/${name}.cc CONTENT "")
  add_library(${name} OBJECT ${PROJECT_BINARY_DIR}/${name}.cc)
  target_link_libraries(${name} PRIVATE private_protobuf fmt::fmt ${arg_LINK})
  target_compile_options(${name} PRIVATE -pthread ${arg_OPTIONS})
  target_precompile_headers(${name} PRIVATE ${arg_HEADERS})
  collect_targets(${PROJECT_SOURCE_DIR} targets)
  list(FILTER targets INCLUDE REGEX ${pattern})
  foreach(target ${targets})
    # The headers are used only under the definitions that they were compiled with. Some
    # libraries bring -pthread, which is one.
    target_compile_options(${target} PRIVATE -pthread)
    target_compile_definitions(${target} PRIVATE
      $<TARGET_PROPERTY:fmt::fmt,INTERFACE_COMPILE_DEFINITIONS>)
    target_precompile_headers(${target} REUSE_FROM ${name})
  endforeach()
endfunction()

set(common_headers
  <algorithm> <array> <chrono> <filesystem> <functional> <map> <memory> <optional> <set> <span>
  <string> <vector> <fmt/format.h> <google/protobuf/message.h>
  <google/protobuf/generated_message_reflection.h> <google/protobuf/repeated_field.h>)
share_headers(product_headers
  "^deeppipe_(proto|runtime|data|model|parallel|store|engine|infer|train|study|launch)$"
  HEADERS ${common_headers})
if(DEEPPIPE_TESTS)
  share_headers(test_headers "_(test|suite)$"
    HEADERS ${common_headers} <gmock/gmock.h> LINK test_support OPTIONS -O0)
endif()
