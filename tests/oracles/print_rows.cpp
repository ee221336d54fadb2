// Prints each row of its inputs as the reader gives it, for test_rows.py to compare.

#include <iostream>

#include "base/error.h"
#include "data/rows/inputs.h"
#include "data/rows/reader.h"

int main(int argc, char** argv) try {
  using namespace bevatron;
  const Log log = Log::diagnostics();
  read_rows(expand_inputs({argv + 1, argv + argc}, Part::train, log), {}, log,
            [](RowChunk& chunk) -> InOrder {
              std::string rows;
              chunk.for_each([&](int64_t row) { rows.append(chunk.json(row)) += '\n'; });
              return [rows] { std::cout << rows; };
            });
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
