find_package(GTest REQUIRED)

# Tests spend their time in the product, so their own code is built for a short compile.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O0>")

add_library(test_support STATIC support/main.cc)
target_link_libraries(test_support PUBLIC GTest::gmock)

# Adds a test. Programs exit with 77 if they have skipped all their cases, which is not a pass.
function(deeppipe_add_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
endfunction()

# Makes one test program, NAME_test, of the folder's sources and the given libraries.
function(deeppipe_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cc)
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE test_support ${ARGN})
  deeppipe_add_test(${name} ${name}_test)
endfunction()

# Runs Python tests, given as unittest names them, on one of the build's programs.
find_package(Python3 REQUIRED)
function(deeppipe_python_test name program tests)
  deeppipe_add_test(${name}
    ${PROJECT_SOURCE_DIR}/tests/support/run_python.sh ${Python3_EXECUTABLE} ${tests})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT DEEPPIPE=$<TARGET_FILE:${program}>)
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(file ${folders})
  get_filename_component(folder ${file} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
