# Compiles through ccache if it is installed, unless the user has chosen a launcher.

find_program(DEEPPIPE_CCACHE ccache)
if(NOT EXISTS "${DEEPPIPE_CCACHE}" OR DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  return()
endif()
# ccache's manual asks for this sloppiness with precompiled headers. The depend mode saves a run of
# the preprocessor on each miss.
set(CMAKE_CXX_COMPILER_LAUNCHER
    env CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_DEPEND=1 ${DEEPPIPE_CCACHE})
set(CMAKE_CUDA_COMPILER_LAUNCHER ${DEEPPIPE_CCACHE})
