# Writes the bytes of the file INPUT to OUTPUT, as the elements of a C++ array.

file(READ ${INPUT} digits HEX)
string(REGEX REPLACE "(..)" "0x\\1," elements "${digits}")
file(WRITE ${OUTPUT} "${elements}\n")
