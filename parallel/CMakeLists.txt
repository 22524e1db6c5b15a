file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX /comm/nccl/)
add_library(deeppipe_parallel STATIC ${sources})
target_link_libraries(deeppipe_parallel PUBLIC deeppipe_runtime
  PRIVATE MPI::MPI_CXX nlohmann_json::nlohmann_json)
add_subdirectory(comm/nccl)
