file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(deeppipe_engine STATIC ${sources})
target_link_libraries(deeppipe_engine PUBLIC deeppipe_store deeppipe_parallel)
