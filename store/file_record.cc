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

Json ReadRecord(const std::filesystem::path& file) {
  Json empty = {{"crc32", Json::object()}};
  try {
    Json json = ReadJson(file);
    return json.value("crc32", Json()).is_object() ? json : empty;
  } catch (const UserError&) {
    return empty;
  }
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

FileNames RecordedFiles(const std::filesystem::path& folder, const std::string& name) {
  const Json json = ReadRecord(folder / name);
  FileNames files;
  for (const auto& entry : json.at("crc32").items()) files.insert(entry.key());
  return files;
}

FileNames UnchangedFiles(const std::filesystem::path& folder, const std::string& name) {
  Json json = ReadRecord(folder / name);
  const Json checksums = json["crc32"];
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
