#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/flags/command.h"

namespace bevatron {

struct FlagSpec;

/// A command line, read against the flag table. Parsing never throws: faults are kept in
/// problems(), so that they reach the user together with those that later checks find.
///
/// Flags are asked for by their main name, dashes included. A flag that was not given, or was given
/// a bad value, reads as its default from the table.
class Flags {
 public:
  /// One flag that was given. After repeats it holds the last.
  struct Given {
    const FlagSpec* spec = nullptr;
    std::string spelling;             ///< As typed, which may be an alias.
    std::vector<std::string> values;  ///< Numbers are in one canonical spelling.
    bool valid = true;
  };

  /// `words` are those after the command's name.
  Flags(Command command, std::vector<std::string> words);

  Command command() const { return command_; }
  const std::vector<std::string>& words() const { return words_; }
  /// The words that belong to no flag.
  const std::vector<std::string>& operands() const { return operands_; }
  const std::vector<Given>& given() const { return given_; }
  const std::vector<std::string>& problems() const { return problems_; }

  /// Whether the flag was given, with a good value if it takes one.
  bool has(std::string_view name) const;
  /// Whether the flag was given a bad value. Checks that need it stay quiet then.
  bool is_faulty(std::string_view name) const;

  /// Nothing if the flag is absent and has no default.
  std::optional<int64_t> integer(std::string_view name) const;
  std::optional<double> real(std::string_view name) const;
  /// Empty if the flag is absent and has no default.
  std::string text(std::string_view name) const;
  std::vector<std::string> list(std::string_view name) const;

 private:
  const Given* find(std::string_view name) const;
  size_t read_flag(size_t at);

  Command command_;
  std::vector<std::string> words_;
  std::vector<std::string> operands_;
  std::vector<Given> given_;
  std::vector<std::string> problems_;
};

}  // namespace bevatron
