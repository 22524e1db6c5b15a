file(GLOB suite CONFIGURE_DEPENDS suite/*.cc)
add_library(operation_suite OBJECT ${suite})
target_link_libraries(operation_suite PUBLIC test_support deeppipe_runtime)
set_source_files_properties(suite/device.cc suite/reference.cc PROPERTIES COMPILE_OPTIONS -O1
                            SKIP_PRECOMPILE_HEADERS ON)

deeppipe_test(runtime operation_suite PkgConfig::hwy)

# The suite again, on the paths that other processors take. TEST_ISA names the instructions that the
# back end must then be using, and the test is skipped on a processor that lacks them.
function(operations_with name)
  deeppipe_add_test(runtime_${name} runtime_test --gtest_filter=OperationTest.*:CpuThreads*)
  set_tests_properties(runtime_${name} PROPERTIES ENVIRONMENT "${ARGN}")
endfunction()
operations_with(onednn TEST_GEMM=onednn)
operations_with(avx512_bf16 TEST_GEMM=own ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16
                "TEST_ISA=AVX-512 with bf16")
operations_with(avx512 TEST_GEMM=own ONEDNN_MAX_CPU_ISA=AVX512_CORE TEST_ISA=AVX-512)
operations_with(avx2 TEST_GEMM=own ONEDNN_MAX_CPU_ISA=AVX2 TEST_ISA=AVX2)
operations_with(baseline TEST_GEMM=own ONEDNN_MAX_CPU_ISA=SSE41 TEST_ISA=baseline)
