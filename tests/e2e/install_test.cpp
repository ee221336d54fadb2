// What `cmake --install` leaves, and the library's installed interface.

#include <fmt/core.h>

#include "bevatron/bevatron.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

TEST(Library, GeneratesWhatTheProgramDoes) {
  const Workspace work;
  work.train("run", "--save saved --save-interval 8");
  LanguageModel model(work / "saved", {"--threads", "1"});
  EXPECT_EQ(model.encode("ab"), (std::vector<int32_t>{97, 98}));
  EXPECT_EQ(model.decode({97, 98}), "ab");
  for (const std::string prompt : {"the ", "fox"}) {
    std::string pieces;
    const std::string text =
        model.generate(prompt, {.max_tokens = 9, .temperature = 0.5, .top_k = 20, .seed = 5},
                       [&](std::string_view piece) { pieces += piece; });
    EXPECT_EQ(pieces, text);
    EXPECT_EQ(prompt + text + "\n",
              work.run(fmt::format("bevatron generate --load saved --prompt '{}' --tokens 9 "
                                   "--temperature 0.5 --top-k 20 --seed 5",
                                   prompt))
                  .out);
  }
  EXPECT_TRUE(mentions(error_of([&] { model.decode({257}); }), {"257 is no token id"}));
  EXPECT_TRUE(mentions(error_of([&] { model.generate("", {.top_p = 0}); }), {"top_p"}));
  EXPECT_TRUE(mentions(error_of([&] { return LanguageModel(work / "no"); }), {"does not exist"}));
}

TEST(Library, TakesANameOnTheHub) {
  const TempFolder cache;
  const Path fixture = source_path("tests/fixtures/folders/model");
  const std::string commit(40, 'a');
  const Path snapshot = cache / "models--acme--tiny/snapshots" / commit;
  create_folder(snapshot);
  std::filesystem::copy(fixture, snapshot);
  const std::string usual_cache = std::getenv("HF_HUB_CACHE");
  ::setenv("HF_HUB_CACHE", cache.path().c_str(), 1);
  LanguageModel model("acme/tiny@" + commit);
  ::setenv("HF_HUB_CACHE", usual_cache.c_str(), 1);
  EXPECT_EQ(model.generate("a", {.max_tokens = 4}),
            LanguageModel(fixture).generate("a", {.max_tokens = 4}));
}

bool is_sanitized(const Path& build) {
  return contents_of(build / "CMakeCache.txt").find("-fsanitize") != std::string::npos;
}

TEST(Install, AMovedInstallationRunsAndTheExampleLinksIt) {
  const Path build = executable_path().parent_path();
  if (is_sanitized(build)) GTEST_SKIP() << "the example would need this build's sanitizer";
  const Workspace work;
  work.train("run", "--save saved --save-interval 8");
  const Outcome outcome = work.run(fmt::format(
      "cmake --install '{}' --prefix first >&2 && mv first 'moved here' && "
      "cmake -S '{}' -B example -G Ninja -DCMAKE_PREFIX_PATH=\"$PWD/moved here\" >&2 && "
      "cmake --build example >&2 && echo the | example/complete saved",
      build.string(), source_path("examples/library").string()));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.out, work.run("'moved here/bin/bevatron' generate --load saved --prompt the "
                                  "--tokens 20 --temperature 0")
                             .out);
  EXPECT_EQ(work.run("cd 'moved here/include' && find . -type f").out, "./bevatron/bevatron.h\n");
}

TEST(Install, TheProgramAndOneThatLinksTheLibraryFindTheInstalledPlugIn) {
  const Path build = executable_path().parent_path();
  if (is_sanitized(build)) GTEST_SKIP() << "the program would need this build's sanitizer";
  const Workspace work;
  write_file_atomically(work / "CMakeLists.txt", R"(cmake_minimum_required(VERSION 3.22)
    project(own LANGUAGES CXX)
    find_package(bevatron REQUIRED)
    add_executable(own own.cpp)
    target_link_libraries(own PRIVATE bevatron::bevatron))");
  write_file_atomically(work / "own.cpp", R"(#include <bevatron/bevatron.h>
    int main(int argc, char** argv) { return bevatron::run_command_line({argv, argv + argc}); })");
  const Outcome built = work.run(fmt::format(
      "cmake --install '{}' --prefix first && mv first 'moved here' && "
      "cmake -S . -B own -G Ninja -DCMAKE_PREFIX_PATH=\"$PWD/moved here\" && cmake --build own",
      build.string()));
  ASSERT_EQ(built.status, 0) << built.out << built.err;
  const auto build_index = [&](std::string_view program) {
    return work.run(fmt::format(
        "rm -rf project && {} retro build --retro-project-dir project --data-path "
        "data_text_document --tokenizer-type ByteTokenizer --seq-length 16 --retro-chunk-length 8",
        program));
  };
  const auto programs = {"'moved here/bin/bevatron'", "own/own"};
  for (const char* program : programs) {
    const Outcome outcome = build_index(program);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_TRUE(exists(work / "project/retrieval/index/Flat.faiss"));
  }
  std::filesystem::remove(work / "moved here/lib/bevatron/libbevatron_faiss.so");
  for (const char* program : programs) {
    EXPECT_TRUE(mentions(build_index(program).err, {"libbevatron_faiss.so", "lib/bevatron"}));
  }
}

TEST(Install, AProjectThatFetchesTheSourceKeepsItsOwnSettings) {
  const Workspace work;
  write_file_atomically(work / "CMakeLists.txt", R"(cmake_minimum_required(VERSION 3.22)
    project(own LANGUAGES CXX)
    enable_testing()
    set(CMAKE_DEBUG_POSTFIX d)
    set(CMAKE_CXX_VISIBILITY_PRESET hidden)
    include(FetchContent)
    FetchContent_Declare(bevatron SOURCE_DIR "${FROM}")
    FetchContent_MakeAvailable(bevatron)
    add_executable(complete "${FROM}/examples/library/complete.cpp")
    target_link_libraries(complete PRIVATE bevatron::bevatron))");
  const auto configure = [&](std::string_view more) {
    const Outcome outcome = work.run(fmt::format(
        "cmake -S . -B own -G Ninja -DBEVATRON_CUDA=OFF -DFROM='{}' {} >&2 && ninja -C own -t "
        "commands",
        source_path("").string(), more));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    write_file_atomically(work / "commands", outcome.out);
  };
  const auto command_for = [&](std::string_view output) {
    return work.run(fmt::format("grep -e ' -o [^ ]*{} ' commands", output)).out;
  };
  configure("");
  EXPECT_TRUE(mentions(contents_of(work / "own/CMakeCache.txt"), {"CMAKE_BUILD_TYPE:STRING=\n"}));
  EXPECT_TRUE(mentions(command_for("kernels.cpp.o"), {" -O2 "}));
  EXPECT_TRUE(mentions(command_for("complete.cpp.o"), {"/src "}));
  EXPECT_EQ(command_for("complete.cpp.o").find(" -O"), std::string::npos);
  EXPECT_TRUE(mentions(command_for("complete"), {"-rpath,", "bevatron-build/plugins"}));
  EXPECT_TRUE(mentions(work.run("ctest --test-dir own -N").out, {"Total Tests: 0"}));
  EXPECT_EQ(work.run("cmake --install own --prefix installed").status, 0);
  EXPECT_FALSE(exists(work / "installed"));

  configure("-DCMAKE_BUILD_TYPE=Debug");
  EXPECT_NE(command_for("plugins/libbevatron_faiss.so"), "");
  EXPECT_TRUE(mentions(command_for("faiss_plugin.cpp.o"), {"-fvisibility=default"}));
}

}  // namespace
}  // namespace bevatron::test
