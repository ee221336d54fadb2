#include "comm/placement/job_secret.h"

#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "base/error.h"
#include "base/files.h"
#include "comm/placement/variables.h"

namespace bevatron {
namespace {

constexpr size_t kShortestSecret = 16;
constexpr int64_t kLongestSecretFile = 4096;

Secret checked_secret(std::string text, std::string origin) {
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  if (text.size() < kShortestSecret) {
    fail<UsageError>(
        "the job's secret in {} has {} characters, and so could be guessed; give it at least {}, "
        "as from `openssl rand -hex 32`, or remove it",
        origin, text.size(), kShortestSecret);
  }
  return Secret(text, std::move(origin));
}

std::optional<Path> home_folder(const Environment& environment) {
  if (const auto home = text_variable(environment, "HOME")) return *home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16 << 10> text{};
  ::getpwuid_r(::geteuid(), &entry, text.data(), text.size(), &found);
  return found != nullptr ? std::optional<Path>(entry.pw_dir) : std::nullopt;
}

/// Whether the file is there afterwards. Ranks on many hosts may race to make it: the link gives
/// the name to one complete draft, and all read that one.
bool provide_secret_file(const Path& file) {
  if (::access(file.c_str(), F_OK) == 0) return true;
  std::string draft = file.string() + "-XXXXXX";
  const int descriptor = ::mkstemp(draft.data());
  if (descriptor < 0) return false;
  const std::string text = random_token() + '\n';
  const bool written =
      ::write(descriptor, text.data(), text.size()) == std::ssize(text) && ::fsync(descriptor) == 0;
  ::close(descriptor);
  const bool named = written && (::link(draft.c_str(), file.c_str()) == 0 || errno == EEXIST);
  ::unlink(draft.c_str());
  return named;
}

Secret read_secret_file(const Path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) == 0 && (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    fail(
        "{} holds the secret of your jobs, but others may use it (mode {:o}). Remove it, and a new "
        "one is made; or set {}",
        file.string(), status.st_mode & ACCESSPERMS, kSecretVariable);
  }
  return checked_secret(read_file(file, kLongestSecretFile), file.string());
}

/// Anyone may have made a folder of this name in /tmp.
bool is_private_folder(const Path& folder) {
  struct stat status{};
  return ::lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == ::geteuid() && (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

}  // namespace

Secret find_job_secret(const Environment& environment) {
  if (const auto given = text_variable(environment, kSecretVariable)) {
    return checked_secret(*given, kSecretVariable);
  }
  if (const std::optional<Path> home = home_folder(environment)) {
    const Path file = *home / ".bevatron" / "job-secret";
    ::mkdir(file.parent_path().c_str(), S_IRWXU);
    if (provide_secret_file(file)) return read_secret_file(file);
  }
  const Path folder = Path(text_variable(environment, "TMPDIR").value_or("/tmp")) /
                      fmt::format("bevatron-{}", ::geteuid());
  ::mkdir(folder.c_str(), S_IRWXU);
  if (!is_private_folder(folder) || !provide_secret_file(folder / "job-secret")) {
    fail(
        "cannot keep the job's secret in the home folder, nor privately in {}; give every rank the "
        "same {}, of at least {} characters",
        folder.string(), kSecretVariable, kShortestSecret);
  }
  return read_secret_file(folder / "job-secret");
}

void lend_secret_to_containers(Environment& environment) {
  if (text_variable(environment, kSecretVariable)) return;
  const std::optional<std::string> allocation = text_variable(environment, "SLURM_JOB_ID");
  environment[kSecretVariable] =
      allocation ? find_job_secret(environment).sign({"allocation", *allocation}) : random_token();
}

}  // namespace bevatron
