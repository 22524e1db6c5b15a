# Finds the libraries that deeppipe is built on. tools/setup.sh installs them.

# conda's compiler goes with conda's libraries, before any of the system's. It never looks in
# /usr/include, and CMake never passes that folder, so a header found there would be missing.
string(FIND "${CMAKE_CXX_COMPILER}" "$ENV{CONDA_PREFIX}/" place)
if(DEFINED ENV{CONDA_PREFIX} AND place EQUAL 0)
  list(PREPEND CMAKE_PREFIX_PATH $ENV{CONDA_PREFIX})
  list(APPEND CMAKE_IGNORE_PATH /usr/include /include)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(Protobuf REQUIRED)
find_package(ZLIB REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(gflags REQUIRED IMPORTED_TARGET gflags)
pkg_check_modules(glog REQUIRED IMPORTED_TARGET libglog)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(sentencepiece REQUIRED IMPORTED_TARGET sentencepiece)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

# oneDNN's own package file asks for OpenCL, which only its GPU engine uses.
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_path(RANDOM123_INCLUDE_DIR Random123/philox.h PATHS ${CMAKE_CURRENT_LIST_DIR}/stand_in)

# Debian's SentencePiece exports its own, older copy of protobuf, and a program that links both as
# shared libraries crashes before main. So ours is linked statically, whole so that none of its
# symbols resolves to the other copy, and hidden from that copy. Where there is no static protobuf,
# as in conda-forge, SentencePiece must have been built against the shared one.
get_filename_component(protobuf_folder ${Protobuf_LIBRARY} DIRECTORY)
add_library(private_protobuf INTERFACE)
if(EXISTS ${protobuf_folder}/libprotobuf.a)
  target_include_directories(private_protobuf SYSTEM INTERFACE ${Protobuf_INCLUDE_DIRS})
  target_link_options(private_protobuf INTERFACE
    "LINKER:--whole-archive,${protobuf_folder}/libprotobuf.a,--no-whole-archive"
    "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/private_protobuf.map")
  target_link_libraries(private_protobuf INTERFACE ZLIB::ZLIB Threads::Threads)
else()
  target_link_libraries(private_protobuf INTERFACE protobuf::libprotobuf)
endif()
