#include "train/report/rank_log.h"

#include <fmt/format.h>
#include <glog/logging.h>
#include <unistd.h>

namespace deeppipe {

void OpenRankLog(const World& world, const std::filesystem::path& run) {
  // Without a shared file system there is no folder, and the rank goes without.
  std::error_code error;
  std::filesystem::create_directory(run / "logs", error);
  if (error) return;
  const std::string file = run / "logs" / fmt::format("rank-{}.log", world.rank());
  for (const auto severity :
       {google::GLOG_INFO, google::GLOG_WARNING, google::GLOG_ERROR, google::GLOG_FATAL}) {
    google::SetLogDestination(severity, severity == google::GLOG_INFO ? file.c_str() : "");
    google::SetLogSymlink(severity, "");
  }
  FLAGS_timestamp_in_logfile_name = false;
  FLAGS_logbuflevel = -1;
  FLAGS_stderrthreshold = google::GLOG_FATAL;
  FLAGS_logtostderr = false;
  FLAGS_minloglevel = google::GLOG_INFO;
  LOG(INFO) << world.Name(world.rank()) << " of " << world.size() << " is process " << getpid();
}

}  // namespace deeppipe
