deeppipe_python_test(planning_commands deeppipe tests/study/test_commands.py)
deeppipe_python_test(quality_studies deeppipe tests/study/test_quality.py)
