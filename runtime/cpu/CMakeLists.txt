file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
target_sources(deeppipe_runtime PRIVATE ${sources})
target_include_directories(deeppipe_runtime PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(deeppipe_runtime PRIVATE PkgConfig::hwy ${DNNL_LIBRARY} ${CMAKE_DL_LIBS})
