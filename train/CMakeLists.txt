file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(deeppipe_train STATIC ${sources})
target_link_libraries(deeppipe_train PUBLIC deeppipe_infer PRIVATE nlohmann_json::nlohmann_json)
