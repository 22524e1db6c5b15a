#include "store/file_record.h"

#include "runtime/io/checksum.h"
#include "store/json_file.h"

namespace deeppipe {
namespace {

using Json = nlohmann::ordered_json;

uint32_t ChecksumOf(const Json& json) {
  const std::string text = json.dump();
  return Crc32(std::as_bytes(std::span(text)));
}

}  // namespace

void WriteRecord(const OutputFolder& out, const std::string& name, Json json) {
  Json& checksums = json["crc32"] = Json::object();
  for (const std::string& file : FilesMatching(out.Draft(), ".*")) {
    checksums[file] = Crc32OfFile(out.Draft() / file).value();
  }
  const uint32_t own = ChecksumOf(json);
  checksums[name] = own;
  WriteFile(out.Draft() / name, json.dump(2) + "\n");
}

FileNames UnchangedFiles(const std::filesystem::path& folder, const std::string& name) {
  Json json;
  try {
    json = ReadJson(folder / name);
  } catch (const UserError&) {
    return {};
  }
  const Json checksums = json.value("crc32", Json());
  if (!checksums.is_object()) return {};
  json["crc32"].erase(name);
  FileNames files;
  for (const std::string& file : FilesMatching(folder, ".*")) {
    if (!checksums.contains(file)) continue;
    const std::optional<uint32_t> now =
        file == name ? ChecksumOf(json) : Crc32OfFile(folder / file);
    if (now && checksums[file] == *now) files.insert(file);
  }
  return files;
}

}  // namespace deeppipe
