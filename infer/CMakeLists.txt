file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(deeppipe_infer STATIC ${sources})
target_link_libraries(deeppipe_infer PUBLIC deeppipe_engine PRIVATE nlohmann_json::nlohmann_json)
