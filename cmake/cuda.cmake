# Turns CUDA on when it is wanted and nvcc is found. Sets DEEPPIPE_HAS_CUDA and DEEPPIPE_HAS_NCCL.

set(DEEPPIPE_HAS_CUDA OFF)
set(DEEPPIPE_HAS_NCCL OFF)
if(DEEPPIPE_CUDA)
  find_program(DEEPPIPE_NVCC nvcc PATHS /usr/local/cuda/bin)
endif()
if(NOT DEEPPIPE_CUDA OR NOT EXISTS "${DEEPPIPE_NVCC}")
  message(NOTICE "Building without CUDA")
  return()
endif()

execute_process(COMMAND ${DEEPPIPE_NVCC} --version OUTPUT_VARIABLE nvcc_banner)
if(NOT nvcc_banner MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  message(WARNING "Building without CUDA: ${DEEPPIPE_NVCC} is older than 12.0 and lacks C++20")
  return()
endif()

# nvcc refuses compilers that are newer than itself, as conda-forge's often is. The kernels link with
# the rest of the program whichever GCC has built them.
if(NOT CMAKE_CUDA_COMPILER AND NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  foreach(host ${CMAKE_CXX_COMPILER} /usr/bin/g++)
    execute_process(COMMAND ${DEEPPIPE_NVCC} -ccbin ${host} -std=c++20 -x cu -E /dev/null
                    RESULT_VARIABLE refused OUTPUT_QUIET ERROR_QUIET)
    if(NOT refused)
      set(CMAKE_CUDA_HOST_COMPILER ${host})
      break()
    endif()
  endforeach()
  if(refused)
    message(FATAL_ERROR "${DEEPPIPE_NVCC} accepts neither ${CMAKE_CXX_COMPILER} nor /usr/bin/g++. Name "
                        "a GCC that it supports in CUDAHOSTCXX, or configure with -DDEEPPIPE_CUDA=OFF.")
  endif()
endif()

set(CMAKE_CUDA_COMPILER ${DEEPPIPE_NVCC})
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEEPPIPE_ALL_GPUS)
  # Every later GPU either runs this code or compiles the PTX that comes with it.
  set(CMAKE_CUDA_ARCHITECTURES 80)
elseif(NOT CMAKE_CUDA_ARCHITECTURES)
  # Any other GPU from sm_90 on compiles the PTX that comes with sm_90.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90)
  execute_process(COMMAND ${DEEPPIPE_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
  if(known MATCHES "sm_120")
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
enable_language(CUDA)
# That GCC's own libstdc++ may be older than the one which the rest of the program needs.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "^/(usr/)?lib")
find_package(CUDAToolkit REQUIRED)
# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2")
set(DEEPPIPE_HAS_CUDA ON)

# Every kernel is hot, so one that spills registers or indexes an array in local memory fails the
# build.
set(DEEPPIPE_NVCC_FLAGS --expt-relaxed-constexpr
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)

# Most of nvcc's time on a small file goes on headers, so the kernels compile as three units. Sets
# `result` to their files, which it makes in the caller's build folder.
function(deeppipe_kernel_units result extension)
  file(GLOB attention CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/runtime/cuda/kernels/attention/*.cu)
  file(GLOB long_attention CONFIGURE_DEPENDS
       ${PROJECT_SOURCE_DIR}/runtime/cuda/kernels/long_attention/*.cu)
  file(GLOB others CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/runtime/cuda/kernels/*.cu
       ${PROJECT_SOURCE_DIR}/runtime/cuda/kernels/streams/*.cu)
  foreach(unit attention long_attention others)
    string(REPLACE "${PROJECT_SOURCE_DIR}/" "" files "${${unit}}")
    list(TRANSFORM files REPLACE "(.+)" "#include \"\\1\"\n")
    string(JOIN "" text ${files})
    file(CONFIGURE OUTPUT ${unit}.${extension} CONTENT "${text}")
    list(APPEND units ${CMAKE_CURRENT_BINARY_DIR}/${unit}.${extension})
  endforeach()
  set(${result} ${units} PARENT_SCOPE)
endfunction()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME
          PATH_SUFFIXES include)
if(NCCL_INCLUDE_DIR)
  set(DEEPPIPE_HAS_NCCL ON)
else()
  message(WARNING "nccl.h was not found, so this build runs on one GPU at most; set NCCL_HOME")
endif()
