#pragma once

#include <array>
#include <initializer_list>
#include <string_view>

namespace bevatron {

enum class Command {
  preprocess,
  train,
  finetune,
  plan,
  batches,
  eval,
  generate,
  chat,
  serve,
  convert,
  inspect,
  retro,
  selftest,
  run,
  report,
  completion,
};

struct CommandSpec {
  Command command;
  std::string_view name;
  std::string_view arguments;  ///< For the usage line.
  std::string_view summary;
};

/// In the order of Command.
inline constexpr std::array kCommands{
    CommandSpec{Command::preprocess, "preprocess",
                "--input FILE --output-prefix PREFIX --tokenizer-type TYPE [FLAGS]",
                "Tokenize text into a .bin and .idx data set"},
    CommandSpec{Command::train, "train", "FLAGS", "Train a model"},
    CommandSpec{Command::finetune, "finetune", "MODEL DATA... --save DIR [FLAGS OF TRAIN]",
                "Tune a model on records, with chosen defaults, and export it"},
    CommandSpec{Command::plan, "plan", "FLAGS [--world-size N] [--device NAME] [--json]",
                "Check a training run and forecast its memory and speed"},
    CommandSpec{Command::batches, "batches", "FLAGS",
                "Show the batches that a training run would be fed"},
    CommandSpec{Command::eval, "eval", "--load DIR (--data-path PREFIX | --task FILE...) [FLAGS]",
                "Measure loss and perplexity over a data set, or accuracy on tasks"},
    CommandSpec{Command::generate, "generate", "--load DIR --prompt TEXT [FLAGS]",
                "Continue a text"},
    CommandSpec{Command::chat, "chat", "--load DIR [FLAGS]", "Talk to a model in the terminal"},
    CommandSpec{Command::serve, "serve", "--load DIR [--port N] [--host H] [--api-key K] [FLAGS]",
                "Answer requests to OpenAI's interface over HTTP"},
    CommandSpec{Command::convert, "convert", "--load DIR --save DIR --to FORMAT [FLAGS]",
                "Write a checkpoint in another format"},
    CommandSpec{Command::inspect, "inspect", "PATH [FLAGS]",
                "Describe and verify a checkpoint or a data set"},
    CommandSpec{Command::retro, "retro", "build|query --retro-project-dir DIR [FLAGS]",
                "Build Retro's database, or find the neighbours of a run's samples"},
    CommandSpec{Command::selftest, "selftest", "[FLAGS]",
                "Check every op on this machine against its plain reference"},
    CommandSpec{Command::run, "run",
                "[--plan] [--json] [--set 'FLAGS'] [--unset 'FLAGS'] SCRIPT [ARG...]",
                "Run a Megatron launch script as it is"},
    CommandSpec{Command::report, "report", "METRICS_FILE... [--output FILE]",
                "Chart and compare runs on one HTML page"},
    CommandSpec{Command::completion, "completion", "bash|zsh|fish",
                "Print a script that completes commands and flags in a shell"},
};

constexpr const CommandSpec& spec_of(Command command) {
  return kCommands[static_cast<size_t>(command)];
}

/// Whether it has a model write text.
constexpr bool generates_text(Command command) {
  return command == Command::generate || command == Command::chat || command == Command::serve;
}

class CommandSet {
 public:
  constexpr CommandSet(std::initializer_list<Command> commands) {
    for (const Command command : commands) bits_ |= bit(command);
  }

  static constexpr CommandSet all() {
    CommandSet set{};
    set.bits_ = ~0U;
    return set;
  }

  constexpr CommandSet without(Command command) const {
    CommandSet rest = *this;
    rest.bits_ &= ~bit(command);
    return rest;
  }

  constexpr bool contains(Command command) const { return (bits_ & bit(command)) != 0; }
  constexpr bool empty() const { return bits_ == 0; }
  constexpr void insert(Command command) { bits_ |= bit(command); }

 private:
  static constexpr unsigned bit(Command command) { return 1U << static_cast<unsigned>(command); }

  unsigned bits_ = 0;
};

}  // namespace bevatron
