file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(deeppipe_store STATIC ${sources})
target_link_libraries(deeppipe_store PUBLIC deeppipe_data deeppipe_model nlohmann_json::nlohmann_json)

# An export for transformers may need the model's definition in PyTorch.
foreach(name deepnet_layers deepnet_streams modeling_deepnet)
  set(code ${PROJECT_SOURCE_DIR}/tools/deepnet/${name}.py)
  set(embedded ${PROJECT_BINARY_DIR}/generated/${name}.inc)
  add_custom_command(OUTPUT ${embedded} DEPENDS ${code}
    COMMAND ${CMAKE_COMMAND} -DINPUT=${code} -DOUTPUT=${embedded}
            -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake VERBATIM)
  target_sources(deeppipe_store PRIVATE ${embedded})
endforeach()
