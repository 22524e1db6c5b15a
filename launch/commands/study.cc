// `deeppipe study`: sweeps models and layouts, by simulating, timing and training them.
#include "study/study.h"

#include <fmt/format.h>

#include <charconv>

#include "launch/command.h"
#include "launch/flags.h"
#include "runtime/error.h"

DEFINE_string(part, "0/1", "");

namespace deeppipe {
namespace {

void ReadPart(std::string_view text, StudyRequest& request) {
  const auto read = [](std::string_view digits, int& number) {
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
    return error == std::errc() && end == digits.end();
  };
  const size_t slash = text.find('/');
  if (slash == std::string_view::npos || !read(text.substr(0, slash), request.part) ||
      !read(text.substr(slash + 1), request.parts) || request.part < 0 ||
      request.part >= request.parts) {
    throw UserError("--part cannot be \"{}\"; write I/N with I from 0 to N - 1, such as 0/4", text);
  }
}

int Study(const Invocation& invocation) {
  StudyRequest request = {.config = FLAGS_config, .out = FLAGS_out, .data = FLAGS_data};
  ReadPart(FLAGS_part, request);
  const int failures = RunStudy(invocation.world, request);
  fmt::print("{}\n{}\n", (request.out / "report.html").string(),
             (request.out / "results.csv").string());
  if (failures == 0) return 0;
  throw std::runtime_error(
      fmt::format("{} point(s) could not be run; the same command tries them again", failures));
}

const CommandRegistration kStudy({
    .name = "study",
    .summary = "Sweep depth, schemes and layouts, and report what each point costs and how well it "
               "learns.",
    .example = "deeppipe study --config=examples/studies/depth.txtpb --out=study",
    .flags = {{"config", "FILE.txtpb", "The sweeps; see proto/study.proto.", true},
              {"out", "DIR", "The folder for the report. A study that is there resumes.", true},
              {"data", "DATA", "Prepared corpora, with commas, in place of the file's `data`."},
              {"part", "I/N",
               "Do only every N-th point or trial, from number I, as an array's task."}},
    .ranks = Ranks::kCoordinator,
    .run = Study,
});

}  // namespace
}  // namespace deeppipe
