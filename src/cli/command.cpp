#include "command.hpp"

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/program_options.hpp>

namespace tessera::cli {
namespace {

namespace po = boost::program_options;

std::map<std::string, Command>& registry() {
  static std::map<std::string, Command> table;
  return table;
}

std::string spelling(const Option& option) {
  return option.value != nullptr ? fmt::format("--{} {}", option.name, option.value) : fmt::format("--{}", option.name);
}

std::string usage(const Command& command) {
  std::string text = fmt::format("usage: tessera {}", command.name);
  for (const char* name : command.positional) text += fmt::format(" {}", name);
  if (command.takes_overrides) text += " [KEY=VALUE...]";
  for (const Option& option : command.options) {
    text += option.required ? " " + spelling(option) : " [" + spelling(option) + "]";
  }
  return text;
}

std::vector<po::option> split_words(const Command& command, std::span<const std::string> words) {
  po::options_description known;
  known.add_options()("help,h", "");
  for (const Option& option : command.options) {
    if (option.value != nullptr) {
      known.add_options()(option.name, po::value<std::string>());
    } else {
      known.add_options()(option.name, "");
    }
  }
  try {
    return po::command_line_parser(std::vector(words.begin(), words.end()))
        .options(known)
        .style(po::command_line_style::default_style & ~po::command_line_style::allow_guessing)
        .run()
        .options;
  } catch (const po::error& error) {
    refuse("{}\n{}", error.what(), usage(command));
  }
}

void require_complete(const Command& command, const Arguments& arguments) {
  if (arguments.positional.size() < command.positional.size()) {
    refuse("{} is missing\n{}", command.positional[arguments.positional.size()], usage(command));
  }
  for (size_t index = 0; index < arguments.positional.size(); ++index) {
    const char* name = command.positional[std::min(index, command.positional.size() - 1)];
    if (arguments.positional[index].empty()) refuse("{} is empty\n{}", name, usage(command));
  }
  for (const Option& option : command.options) {
    const auto given = arguments.options.find(option.name);
    if (option.required && (given == arguments.options.end() || given->second.empty())) {
      refuse("--{} is missing\n{}", option.name, usage(command));
    }
  }
}

}  // namespace

Registration::Registration(Command command) {
  const std::string name = command.name;
  registry().emplace(name, std::move(command));
}

const std::map<std::string, Command>& commands() { return registry(); }

Arguments parse_arguments(const Command& command, std::span<const std::string> words) {
  Arguments arguments;
  const bool repeats = !command.positional.empty() && std::string_view(command.positional.back()).ends_with("...");
  for (const po::option& word : split_words(command, words)) {
    const std::string value = word.value.empty() ? "" : word.value.front();
    if (!word.string_key.empty()) {
      arguments.options[word.string_key] = value;
    } else if (repeats || arguments.positional.size() < command.positional.size()) {
      arguments.positional.push_back(value);
    } else if (command.takes_overrides) {
      arguments.overrides.push_back(value);
    } else {
      refuse("unexpected argument '{}'\n{}", value, usage(command));
    }
  }
  if (!arguments.options.contains("help")) require_complete(command, arguments);
  return arguments;
}

std::string keyword(const std::string& word) { return boost::to_lower_copy(word); }

std::string help(const Command& command) {
  std::string text = fmt::format("{}\n\n{}", usage(command), command.summary);
  if (command.takes_overrides) text += "\nKEY=VALUE overrides the deck; `tessera keys` lists the keys.";
  if (!command.options.empty()) text += "\n";
  for (const Option& option : command.options) text += fmt::format("\n  {:<27} {}", spelling(option), option.meaning);
  return text;
}

std::string overview() {
  std::string text = "usage: tessera COMMAND [ARGUMENTS]    (alone, or under mpirun or srun)\n";
  for (const auto& [name, command] : commands()) text += fmt::format("\n  {:<10}{}", name, command.summary);
  return text + "\n\n`tessera COMMAND --help` describes one command.";
}

}  // namespace tessera::cli
