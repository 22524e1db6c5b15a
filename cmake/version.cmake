# Gives launch/version.cc the facts of this build. launch/CMakeLists.txt includes it.

set(commit_header ${PROJECT_BINARY_DIR}/generated/build_commit.h)
set(hash_header ${PROJECT_BINARY_DIR}/generated/kernels_hash.h)
add_custom_target(build_commit BYPRODUCTS ${commit_header} ${hash_header} COMMENT "Reading the commit"
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${commit_header}
          -P ${CMAKE_CURRENT_LIST_DIR}/commit.cmake
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${hash_header}
          -P ${CMAKE_CURRENT_LIST_DIR}/kernels_hash.cmake VERBATIM)
add_dependencies(deeppipe_launch build_commit)

set(gpu "none: built without CUDA")
if(DEEPPIPE_HAS_CUDA)
  string(REGEX REPLACE "-real|-virtual" "" architectures "${CMAKE_CUDA_ARCHITECTURES}")
  list(JOIN architectures ", sm_" architectures)
  set(nccl "without NCCL")
  if(DEEPPIPE_HAS_NCCL)
    file(READ ${NCCL_INCLUDE_DIR}/nccl.h header)
    string(REGEX MATCH "NCCL_MAJOR ([0-9]+)[^0-9]+([0-9]+)[^0-9]+([0-9]+)" found "${header}")
    set(nccl "NCCL ${CMAKE_MATCH_1}.${CMAKE_MATCH_2}.${CMAKE_MATCH_3}")
  endif()
  set(gpu "CUDA ${CUDAToolkit_VERSION} for sm_${architectures}, ${nccl}")
endif()
string(JOIN ", " libraries "protobuf ${Protobuf_VERSION}" "Highway ${hwy_VERSION}"
  "SentencePiece ${sentencepiece_VERSION}" "utf8proc ${utf8proc_VERSION}"
  "zlib ${ZLIB_VERSION_STRING}" "fmt ${fmt_VERSION}" "gflags ${gflags_VERSION}"
  "glog ${glog_VERSION}" "nlohmann-json ${nlohmann_json_VERSION}")

set_property(SOURCE version.cc PROPERTY COMPILE_DEFINITIONS
  DEEPPIPE_VERSION="${PROJECT_VERSION}" DEEPPIPE_GPU="${gpu}" DEEPPIPE_LIBRARIES="${libraries}"
  DEEPPIPE_COMPILER="${CMAKE_BUILD_TYPE}, ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_include_directories(deeppipe_launch PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(deeppipe_launch PRIVATE MPI::MPI_CXX ${DNNL_LIBRARY})
