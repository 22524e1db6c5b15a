file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
target_sources(deeppipe_runtime PRIVATE ${sources})
target_include_directories(deeppipe_runtime PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(deeppipe_runtime PRIVATE PkgConfig::hwy ${DNNL_LIBRARY} ${CMAKE_DL_LIBS})
# GCC would copy small structs as vectors. Such a load cannot take its fields from the stores that
# have just written them, so it waits for every store before it, a tile's results included.
set_source_files_properties(${sources} TARGET_DIRECTORY deeppipe_runtime
                            PROPERTIES COMPILE_OPTIONS -fno-tree-slp-vectorize)
