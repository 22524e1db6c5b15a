# Hashes the sources that decide what a GPU runs, in the tree SOURCE. It writes the hash to the
# header OUTPUT if that is given and the hash has changed, and otherwise prints it.

file(GLOB_RECURSE files RELATIVE ${SOURCE} ${SOURCE}/runtime/cuda/*.cu ${SOURCE}/runtime/cuda/*.cuh
     ${SOURCE}/runtime/cuda/*.cc ${SOURCE}/runtime/cuda/*.h ${SOURCE}/runtime/dropout.h
     ${SOURCE}/runtime/muon.h ${SOURCE}/runtime/philox.h ${SOURCE}/runtime/streams.h)
list(SORT files)
set(listing "")
foreach(file ${files})
  file(SHA256 ${SOURCE}/${file} hash)
  string(APPEND listing "${hash}  ${file}\n")
endforeach()
string(SHA256 hash "${listing}")
if(OUTPUT)
  file(CONFIGURE OUTPUT ${OUTPUT} CONTENT "#define DEEPPIPE_KERNELS_HASH \"${hash}\"\n")
else()
  execute_process(COMMAND ${CMAKE_COMMAND} -E echo ${hash})
endif()
