file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(deeppipe_data STATIC ${sources})
target_link_libraries(deeppipe_data PUBLIC deeppipe_runtime
  PRIVATE PkgConfig::sentencepiece PkgConfig::utf8proc ZLIB::ZLIB PkgConfig::zstd
          nlohmann_json::nlohmann_json)
