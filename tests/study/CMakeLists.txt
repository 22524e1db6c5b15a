deeppipe_python_test(planning_commands deeppipe tests/study/test_commands.py)
