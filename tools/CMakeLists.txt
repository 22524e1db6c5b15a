add_executable(microbench benchmarks/microbench.cc)
target_link_libraries(microbench PRIVATE deeppipe_runtime)

add_executable(print_masks checks/print_masks.cc)
target_link_libraries(print_masks PRIVATE deeppipe_engine nlohmann_json::nlohmann_json)
