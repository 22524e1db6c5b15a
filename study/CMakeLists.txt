file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(deeppipe_study STATIC ${sources})
target_link_libraries(deeppipe_study PUBLIC deeppipe_train PRIVATE nlohmann_json::nlohmann_json)
