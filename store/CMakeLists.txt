file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(deeppipe_store STATIC ${sources})
target_link_libraries(deeppipe_store PUBLIC deeppipe_data deeppipe_model
                                     PRIVATE nlohmann_json::nlohmann_json)
