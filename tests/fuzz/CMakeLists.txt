# run.sh builds fuzzer.cc, with clang.
add_executable(fuzz_test readers.cc readers_test.cc)
target_link_libraries(fuzz_test PRIVATE test_support deeppipe_engine nlohmann_json::nlohmann_json)
deeppipe_add_test(fuzz fuzz_test)
