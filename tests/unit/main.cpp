#define CATCH_CONFIG_RUNNER
#include <array>

#include "catch.hpp"
#include "tessera/comm/job.hpp"

void tessera::test::check_error(ExitStatus status, const std::function<void()>& work,
                                std::initializer_list<std::string> fragments) {
  try {
    work();
    FAIL_CHECK("no error; expected one with: " << (fragments.size() > 0 ? *fragments.begin() : ""));
  } catch (const Error& error) {
    const std::string message = error.what();
    INFO(message);
    CHECK(error.status() == status);
    for (const std::string& fragment : fragments) {
      INFO("expected: " << fragment);
      CHECK(message.find(fragment) != std::string::npos);
    }
  }
}

int main(int argc, char** argv) {
  Catch::Session session;
  // Catch2 3 would shuffle the cases, and differently on each rank.
  const std::array in_order = {"unit-tests", "--order", "decl"};
  session.applyCommandLine(static_cast<int>(in_order.size()), in_order.data());
  const int status = session.run(argc, argv);
  tessera::Job::finish();
  return status;
}
