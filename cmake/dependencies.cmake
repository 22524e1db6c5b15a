# Finds the libraries that deeppipe is built on. tools/setup.sh installs them.

# conda's compiler goes with conda's libraries, before any of the system's. It never looks in
# /usr/include, and CMake never passes that folder, so a header found there would be missing.
string(FIND "${CMAKE_CXX_COMPILER}" "$ENV{CONDA_PREFIX}/" place)
if(DEFINED ENV{CONDA_PREFIX} AND place EQUAL 0)
  list(PREPEND CMAKE_PREFIX_PATH $ENV{CONDA_PREFIX})
  list(APPEND CMAKE_IGNORE_PATH /usr/include /include)
endif()

# The oldest versions that have been tried are Debian 12's.
function(require_version name found least)
  if(found VERSION_LESS least)
    message(FATAL_ERROR "deeppipe needs ${name} ${least} or later, and this system has ${found}. "
                        "docs/install.md shows how to get newer libraries from conda-forge.")
  endif()
endfunction()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  require_version(GCC ${CMAKE_CXX_COMPILER_VERSION} 12)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
# From version 22 on, protobuf needs Abseil, which only its own package file brings in.
set(protobuf_MODULE_COMPATIBLE ON CACHE BOOL "" FORCE)
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
find_package(ZLIB REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(gflags REQUIRED IMPORTED_TARGET gflags)
# Debian's package file for glog needs libunwind's headers, and conda-forge has no libglog.pc.
pkg_check_modules(libglog IMPORTED_TARGET GLOBAL libglog)
if(libglog_FOUND)
  add_library(glog::glog ALIAS PkgConfig::libglog)
  set(glog_VERSION ${libglog_VERSION})
else()
  find_package(glog REQUIRED)
endif()
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(sentencepiece REQUIRED IMPORTED_TARGET sentencepiece)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)

require_version(protobuf ${Protobuf_VERSION} 3.21)
require_version(glog ${glog_VERSION} 0.6)
require_version(fmt ${fmt_VERSION} 9)
require_version(Highway ${hwy_VERSION} 1.0.3)

# oneDNN's own package file asks for OpenCL, which only its GPU engine uses.
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)

# Debian's SentencePiece exports its own, older copy of protobuf, and a program that links both as
# shared libraries crashes before main. So ours is linked statically, whole so that none of its
# symbols resolves to the other copy, and hidden from that copy. Where there is no static protobuf,
# as in conda-forge, SentencePiece must have been built against the shared one.
get_filename_component(protobuf_folder "${Protobuf_LIBRARY}" DIRECTORY)
add_library(private_protobuf INTERFACE)
if(NOT TARGET absl::base AND EXISTS ${protobuf_folder}/libprotobuf.a)
  target_include_directories(private_protobuf SYSTEM INTERFACE ${Protobuf_INCLUDE_DIRS})
  target_link_options(private_protobuf INTERFACE
    "LINKER:--whole-archive,${protobuf_folder}/libprotobuf.a,--no-whole-archive"
    "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/private_protobuf.map")
  target_link_libraries(private_protobuf INTERFACE ZLIB::ZLIB Threads::Threads)
else()
  target_link_libraries(private_protobuf INTERFACE protobuf::libprotobuf)
endif()
