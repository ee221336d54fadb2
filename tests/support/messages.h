#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "base/log.h"

namespace bevatron::test {

/// Succeeds if `text` contains every one of `parts`.
::testing::AssertionResult mentions(std::string_view text,
                                    std::initializer_list<std::string_view> parts);

/// The text of the Error that `action` throws; fails the test if it throws none.
std::string error_of(const std::function<void()>& action);

/// Collects what is written to its Log.
struct RecordedLog {
  std::string info;
  std::string warnings;

  Log log();
};

}  // namespace bevatron::test
