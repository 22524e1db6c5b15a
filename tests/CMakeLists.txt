find_package(GTest REQUIRED)

# Tests spend their time in the product, so their own code is built for a short compile.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O0>")

add_library(test_support INTERFACE)
target_link_libraries(test_support INTERFACE GTest::gmock GTest::gmock_main)

# Makes one test program, NAME_test, of the folder's sources and the given libraries.
function(deeppipe_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cc)
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE test_support ${ARGN})
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# Runs Python tests, given as unittest names them, on one of the build's programs.
find_package(Python3 REQUIRED)
function(deeppipe_python_test name program tests)
  add_test(NAME ${name}
    COMMAND ${PROJECT_SOURCE_DIR}/tests/support/run_python.sh ${Python3_EXECUTABLE} ${tests})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 ENVIRONMENT DEEPPIPE=$<TARGET_FILE:${program}>)
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(file ${folders})
  get_filename_component(folder ${file} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
