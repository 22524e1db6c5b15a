# Builds deeppipe without root; docs/install.md has the commands.
name: deeppipe
channels: [conda-forge]
dependencies:
  - binutils
  - gcc
  - gxx
  - conda-gcc-specs
  - cmake
  - ninja
  - pkg-config
  - python
  - openmpi
  - libprotobuf
  - gflags
  - glog
  - fmt
  - libhwy
  - onednn
  - libsentencepiece
  - libutf8proc
  - zlib
  - zstd
  - nlohmann_json
  - gtest
  - gmock
