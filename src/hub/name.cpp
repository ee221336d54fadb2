#include "hub/name.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace bevatron::hub {
namespace {

constexpr size_t kMaxNameLength = 96;
constexpr size_t kMaxPathLength = 200;

/// What people call their folders. Whoever takes such a name on the hub gets no mistyped path.
constexpr auto kUsualFolders = std::to_array<std::string_view>(
    {"build",   "cache",     "checkpoint", "checkpoints", "ckpt",        "ckpts",
     "data",    "dataset",   "datasets",   "exp",         "experiments", "export",
     "exports", "home",      "logs",       "mnt",         "model",       "models",
     "out",     "output",    "outputs",    "path",        "pretrained",  "results",
     "run",     "runs",      "save",       "saved",       "saves",       "scratch",
     "tmp",     "tokenizer", "tokenizers", "weights",     "work",        "workspace"});
constexpr auto kFileEndings =
    std::to_array<std::string_view>({".bin", ".ckpt", ".idx", ".json", ".jsonl", ".model", ".pt",
                                     ".pth", ".safetensors", ".txt", "_document", "/release"});

bool is_word_letter(char letter) {
  return std::isalnum(static_cast<uint8_t>(letter)) != 0 || letter == '_';
}

bool is_name_part(std::string_view part) {
  return part.size() <= kMaxNameLength && is_plain_path(part) && part.find('/') == part.npos &&
         is_word_letter(part.front()) && is_word_letter(part.back()) &&
         part.find("--") == part.npos;
}

bool is_there(const Path& path) {
  std::error_code ignored;
  return exists(std::filesystem::symlink_status(path, ignored));
}

bool looks_like_path(std::string_view text, const Path& output) {
  const Path folder = Path(text).parent_path();
  const Path written = std::filesystem::absolute(Path(".") / output).lexically_normal();
  const Path within = written.lexically_relative(std::filesystem::absolute(folder));
  return is_there(folder) || (!within.empty() && *within.begin() != "..") ||
         std::ranges::count(kUsualFolders, folder.string()) > 0 ||
         text.find("/iter_") != text.npos ||
         std::ranges::any_of(kFileEndings, [&](auto ending) { return text.ends_with(ending); });
}

}  // namespace

std::optional<Name> parse_name(std::string_view text) {
  const size_t at = text.find('@');
  const std::string_view repository = text.substr(0, at);
  const size_t slash = repository.find('/');
  const bool is_repository = slash == text.npos ? at != text.npos && is_name_part(repository)
                                                : is_name_part(repository.substr(0, slash)) &&
                                                      is_name_part(repository.substr(slash + 1));
  Name name{std::string(repository)};
  if (at != text.npos) name.revision = text.substr(at + 1);
  if (!is_repository || !is_plain_path(name.revision)) return std::nullopt;
  return name;
}

std::optional<Name> name_unless_path(std::string_view text, const Path& output) {
  std::optional<Name> name = parse_name(text);
  if (!name || is_there(text) || text == output.string()) return std::nullopt;
  if (text == name->repository && looks_like_path(text, output)) return std::nullopt;
  return name;
}

bool is_hexadecimal(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

bool is_plain_path(std::string_view text) {
  const std::string bracketed = "/" + std::string(text) + "/";
  const auto is_allowed = [](char letter) {
    return is_word_letter(letter) || letter == '-' || letter == '.' || letter == '/';
  };
  return text.size() <= kMaxPathLength && std::ranges::all_of(text, is_allowed) &&
         std::ranges::none_of(std::array{"//", "/.", ".."},
                              [&](auto mark) { return bracketed.find(mark) != bracketed.npos; });
}

}  // namespace bevatron::hub
