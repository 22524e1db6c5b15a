file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(deeppipe_model STATIC ${sources})
target_link_libraries(deeppipe_model PUBLIC deeppipe_runtime)
