#include "shared_survey.hpp"

#include <sstream>

#include "tessera/comm/ask_first_rank.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

// A fault is left to the opening that follows, where all ranks meet it and it is named with its key.
std::string unless_refused(const std::function<std::string()>& work) {
  try {
    return work();
  } catch (const Error&) {
    return {};
  }
}

template <class Text>
void append_texts(const std::string& joined, std::vector<Text>& texts) {
  std::istringstream stream(joined);
  for (std::string text; std::getline(stream, text, '\0');) texts.emplace_back(text);
}

}  // namespace

FileSurvey share_survey(const FileSurveyor& surveyor, const Job& job) {
  FileSurvey survey;
  const auto list = [&] {
    std::string names;
    for (const std::filesystem::path& file : surveyor.list()) names += file.string() + '\0';
    return names;
  };
  append_texts(ask_first_rank(job, [&] { return unless_refused(list); }), survey.files);
  std::string own;
  job.agree([&] {
    const Range files = share(std::ssize(survey.files), job.size(), job.rank());
    for (int64_t file = files.begin; file < files.end; ++file) {
      own += unless_refused([&] { return surveyor.look(survey.files[file]); }) + '\0';
      heartbeat();
    }
  });
  for (const std::string& findings : job.gather_all(own)) append_texts(findings, survey.findings);
  return survey;
}

}  // namespace tessera
