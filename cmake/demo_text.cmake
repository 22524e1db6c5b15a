# Writes the demo's text into the folder OUTPUT, each file gzipped and as the elements of a C++
# array. PYTHON runs the grammar in the tree SOURCE.

set(folder ${OUTPUT})
execute_process(COMMAND ${PYTHON} -B ${SOURCE}/launch/demo/corpus.py ${folder}
                OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
foreach(name train.de train.en valid.de valid.en)
  set(INPUT ${folder}/${name}.gz)
  set(OUTPUT ${folder}/${name}.inc)
  execute_process(COMMAND gzip --no-name --force ${folder}/${name} COMMAND_ERROR_IS_FATAL ANY)
  include(${CMAKE_CURRENT_LIST_DIR}/embed.cmake)
endforeach()
