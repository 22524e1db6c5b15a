if(NOT DEEPPIPE_HAS_CUDA OR NOT DEEPPIPE_HAS_NCCL)
  return()
endif()

# The kernels' own source on the SIMT shim, and doubles of the CUDA runtime, cuBLASLt and NCCL. The
# linker takes these objects before any library's, so a program that links them gets the rest of
# the product as it was compiled. If a double lacks a function, the link fails on duplicates.
deeppipe_kernel_units(kernels cc)
file(GLOB doubles CONFIGURE_DEPENDS doubles/*.cc)
add_library(fake_gpu OBJECT ${kernels} ${doubles} shim/simt.cc)
target_include_directories(fake_gpu BEFORE PRIVATE shim)
target_include_directories(fake_gpu SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_link_libraries(fake_gpu PUBLIC deeppipe_runtime MPI::MPI_CXX)
target_link_options(fake_gpu INTERFACE -fsanitize=address,alignment -rdynamic
                                       LINKER:--wrap=gethostname)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS
  "-O1;-g1;-fsanitize=address,alignment;-fno-sanitize-recover;-fno-strict-aliasing;-Wno-unknown-pragmas")
set_source_files_properties(shim/simt.cc PROPERTIES COMPILE_OPTIONS "-O2;-fno-builtin")
set_source_files_properties(doubles/cublaslt.cc PROPERTIES COMPILE_OPTIONS -O3)

add_library(gpu_suite OBJECT large_shapes_test.cc)
target_link_libraries(gpu_suite PUBLIC test_support deeppipe_runtime)

add_executable(simt_test simt_test.cc)
target_link_libraries(simt_test PRIVATE fake_gpu operation_suite gpu_suite)
deeppipe_add_test(simt_operations simt_test)
deeppipe_add_test(simt_own_products simt_test --gtest_filter=*InputGradientPasses*bf16:*LinearAdds*bf16)
set_tests_properties(simt_own_products PROPERTIES LABELS simt
  ENVIRONMENT "CUDA_VISIBLE_DEVICES=0;TEST_GEMM=own")

add_executable(deeppipe_on_doubles)
target_link_libraries(deeppipe_on_doubles PRIVATE fake_gpu deeppipe_launch)

foreach(group training.Answers training.Commands training.Steps training.Devices training.Faults
              verdict.Verdict verdict.Tuning)
  string(REGEX REPLACE ".*[.]" doubles_ name ${group})
  string(TOLOWER ${name} name)
  deeppipe_python_test(${name} deeppipe_on_doubles tests.cuda.test_${group})
  set_tests_properties(${name} PROPERTIES LABELS simt)
endforeach()

add_executable(gpu_test gpu_test.cc)
target_include_directories(gpu_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_link_libraries(gpu_test PRIVATE operation_suite gpu_suite)
# Without a GPU the first is skipped, so it must hold nothing else.
deeppipe_add_test(gpu_operations gpu_test --gtest_filter=OperationTest.*:LargeShapeTest.*)
deeppipe_add_test(gpu_libraries gpu_test --gtest_filter=LibraryTest.*ThatWeCall)
deeppipe_add_test(gpu_errors gpu_test --gtest_filter=-OperationTest.*:LargeShapeTest.*:*ThatWeCall)

add_test(NAME spills_fail_the_build
  COMMAND ${CMAKE_CUDA_COMPILER} ${DEEPPIPE_NVCC_FLAGS} -arch=sm_90 -cubin -o spills.cubin
          ${CMAKE_CURRENT_SOURCE_DIR}/spills.cu)
set_tests_properties(spills_fail_the_build PROPERTIES
  PASS_REGULAR_EXPRESSION "error *: Registers are spilled")

set_tests_properties(simt_operations PROPERTIES LABELS simt
  ENVIRONMENT CUDA_VISIBLE_DEVICES=0)
