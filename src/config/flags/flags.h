#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/flags/command.h"

namespace bevatron {

struct FlagSpec;

/// A command line, read against the flag table. Parsing never throws: faults are kept in
/// problems(), so that they reach the user together with those that later checks find.
///
/// Flags are asked for by their main name, dashes included. A flag reads as its default from the
/// table if it was not given, was given a bad value, or is one that this command does not use.
class Flags {
 public:
  /// One flag that was given. After repeats it holds the last.
  struct Given {
    const FlagSpec* spec = nullptr;
    std::string spelling;             ///< As typed, which may be an alias.
    std::vector<std::string> values;  ///< Numbers are in one canonical spelling.
    std::string fault;                ///< Empty if the values are good.
  };

  /// A flag that is refused or unknown, so that a run can start only without it.
  struct Obstacle {
    std::string spelling;
    std::string_view without;  ///< What the run then does; empty if that is not known.
    bool is_mistake = false;   ///< Another flag is probably meant.
  };

  /// `words` are those after the command's name.
  Flags(Command command, std::vector<std::string> words);

  Command command() const { return command_; }
  const std::vector<std::string>& words() const { return words_; }
  /// The words that belong to no flag.
  const std::vector<std::string>& operands() const { return operands_; }
  const std::vector<Given>& given() const { return given_; }
  const std::vector<std::string>& problems() const { return problems_; }
  std::vector<Obstacle> obstacles() const;

  /// Whether the flag was given, with a good value if it takes one.
  bool has(std::string_view name) const;
  /// Whether it was given after --overrides, and so wins where a file or a preset would.
  bool overrides(std::string_view name) const;
  /// Whether the flag was given a bad value. Checks that need it stay quiet then.
  bool is_faulty(std::string_view name) const;

  /// Nothing if the flag is absent and has no default.
  std::optional<int64_t> integer(std::string_view name) const;
  std::optional<double> real(std::string_view name) const;
  /// Empty if the flag is absent and has no default.
  std::string text(std::string_view name) const;
  std::vector<std::string> list(std::string_view name) const;
  /// For a flag that is given or has a default, and whose choices the table lists in the order of
  /// the enum.
  template <class Enum>
  Enum choice(std::string_view name) const {
    return static_cast<Enum>(choice_index(name));
  }

  /// For a flag with a default or a switch: its value, its choice's place in the list, or 1 if
  /// given.
  double number(std::string_view name) const;

  /// The commit that each name on the hub has been found to stand for. Copies share it.
  std::map<std::string, std::string>& hub_commits() const { return *hub_commits_; }

 private:
  int choice_index(std::string_view name) const;
  const FlagSpec& spec_named(std::string_view name) const;
  const Given* find(std::string_view name) const;
  /// Reads the flag at words_[at] and returns the place after its values.
  size_t read_flag(size_t at);
  void record(const FlagSpec& spec, std::string_view spelling, std::vector<std::string> values);

  Command command_;
  std::vector<std::string> words_;
  std::vector<std::string> operands_;
  std::vector<Given> given_;
  std::vector<std::string> problems_;
  std::vector<Obstacle> unknown_;
  std::shared_ptr<std::map<std::string, std::string>> hub_commits_ =
      std::make_shared<std::map<std::string, std::string>>();
};

}  // namespace bevatron
