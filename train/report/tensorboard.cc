#include "train/report/tensorboard.h"

#include <fmt/format.h>

#include <bit>
#include <chrono>
#include <string_view>

#include "proto/tensorboard.pb.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

double Now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// Readers take the files in the order of their names.
fs::path NewFileIn(const fs::path& folder) {
  std::error_code reported_by_the_file;
  fs::create_directory(folder, reported_by_the_file);
  return folder / fmt::format("events.out.tfevents.{:017.6f}.deeppipe", Now());
}

template <typename Number>
std::string BytesOf(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// TFRecord's checksum: CRC-32C, which zlib lacks, rotated and offset.
std::string WithChecksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82F63B78U);
  }
  return bytes + BytesOf(std::rotr(~crc, 15) + 0xA282EAD8U);
}

std::string Record(proto::TensorBoardEvent& event) {
  event.set_wall_time(Now());
  const std::string bytes = event.SerializeAsString();
  return WithChecksum(BytesOf(uint64_t{bytes.size()})) + WithChecksum(bytes);
}

}  // namespace

EventFile::EventFile(const fs::path& folder, int64_t first_step) : file_(NewFileIn(folder)) {
  proto::TensorBoardEvent version;
  version.set_file_version("brain.Event:2");
  proto::TensorBoardEvent start;
  start.set_step(first_step);
  start.mutable_session_log()->set_status(proto::TensorBoardEvent::SessionLog::START);
  file_.Append(Record(version) + Record(start));
}

void EventFile::Append(int64_t step, std::span<const std::pair<std::string, double>> scalars) {
  proto::TensorBoardEvent event;
  event.set_step(step);
  for (const auto& [tag, number] : scalars) {
    auto& value = *event.mutable_summary()->add_value();
    value.set_tag(tag);
    value.set_simple_value(static_cast<float>(number));
  }
  file_.Append(Record(event));
}

void EventFile::AppendText(int64_t step, const std::string& tag, const std::string& markdown) {
  proto::TensorBoardEvent event;
  event.set_step(step);
  auto& value = *event.mutable_summary()->add_value();
  value.set_tag(tag);
  value.mutable_metadata()->mutable_plugin_data()->set_plugin_name("text");
  value.mutable_tensor()->set_dtype(proto::TensorBoardEvent::Summary::Tensor::STRING);
  value.mutable_tensor()->add_string_val(markdown);
  file_.Append(Record(event));
}

}  // namespace deeppipe
