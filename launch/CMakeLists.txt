# An object library, so that the tests can link the same commands to other back ends.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(deeppipe_launch OBJECT ${sources})
target_link_libraries(deeppipe_launch PUBLIC deeppipe_study deeppipe_train deeppipe_infer
                                             PkgConfig::gflags nlohmann_json::nlohmann_json)
include(${PROJECT_SOURCE_DIR}/cmake/version.cmake)

# `train --help` explains the config's keys with the schema's own comments.
set(schema ${PROJECT_BINARY_DIR}/generated/config_schema)
add_custom_command(OUTPUT ${schema}.inc DEPENDS ${PROJECT_SOURCE_DIR}/proto/config.proto
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --include_source_info
          --descriptor_set_out=${schema}.bin ${PROJECT_SOURCE_DIR}/proto/config.proto
  COMMAND ${CMAKE_COMMAND} -DINPUT=${schema}.bin -DOUTPUT=${schema}.inc
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake VERBATIM)
target_sources(deeppipe_launch PRIVATE ${schema}.inc)

# The verdict carries the demo's text, since a GPU's machine may have no Python to write it.
find_package(Python3 REQUIRED)
set(demo ${PROJECT_BINARY_DIR}/generated/demo)
set(demo_text ${demo}/train.de.inc ${demo}/train.en.inc ${demo}/valid.de.inc ${demo}/valid.en.inc)
add_custom_command(OUTPUT ${demo_text} DEPENDS demo/corpus.py demo/words.py
  COMMAND ${CMAKE_COMMAND} -DPYTHON=${Python3_EXECUTABLE} -DSOURCE=${PROJECT_SOURCE_DIR}
          -DOUTPUT=${demo} -P ${PROJECT_SOURCE_DIR}/cmake/demo_text.cmake VERBATIM)
target_sources(deeppipe_launch PRIVATE ${demo_text})

add_executable(deeppipe)
target_link_libraries(deeppipe PRIVATE deeppipe_launch)
set_target_properties(deeppipe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS deeppipe)
