cmake_minimum_required(VERSION 3.22)
project(deeppipe VERSION 0.1.0 LANGUAGES C CXX)

option(DEEPPIPE_CUDA "Build the CUDA back end when nvcc is found" ON)
option(DEEPPIPE_ALL_GPUS "Compile the kernels for each GPU, and not once for all of them" ON)
option(DEEPPIPE_TESTS "Build the tests" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/ccache.cmake)

# Contraction is off so that a value does not depend on which loop the compiler fused it in.
# A switch that leaves out a value is an error, so that a new word of the config cannot go unhandled.
# Designated initialisers leave optional arguments out on purpose.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror=switch;-Wno-missing-field-initializers;-ffp-contract=off>")
include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM ${PROJECT_BINARY_DIR}/generated)

foreach(folder proto runtime data model parallel store engine infer train study launch tools)
  add_subdirectory(${folder})
endforeach()

if(DEEPPIPE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/build_speed.cmake)
include(cmake/packaging.cmake)
