# These run the program as a user does, alone and under mpirun.
file(GLOB tests CONFIGURE_DEPENDS test_*.py)
foreach(test ${tests})
  get_filename_component(name ${test} NAME_WE)
  string(REPLACE test_ launch_ name ${name})
  deeppipe_python_test(${name} deeppipe ${test})
endforeach()
