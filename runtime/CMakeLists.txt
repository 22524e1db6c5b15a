file(GLOB sources CONFIGURE_DEPENDS *.cc io/*.cc)
add_library(deeppipe_runtime STATIC ${sources})
target_link_libraries(deeppipe_runtime PUBLIC deeppipe_proto fmt::fmt glog::glog
                                              Threads::Threads ZLIB::ZLIB)
add_subdirectory(cpu)
add_subdirectory(cuda)
