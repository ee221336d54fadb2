#include "cli/shown_neighbours.h"

#include <nlohmann/json.hpp>

#include <fmt/format.h>

#include "base/json.h"
#include "base/numbers.h"
#include "retrieval/database.h"

namespace bevatron {
namespace {

int64_t chunks_of(const Sample& row, const NeighbourConfig& config) {
  return ceil_div(std::ssize(row.tokens), config.chunk_length);
}

std::span<const int32_t> passage(const Sample& row, const NeighbourConfig& config, int64_t chunk,
                                 int64_t neighbour) {
  const int64_t length = config.retrieved_chunks * config.chunk_length;
  return std::span(row.neighbours.tokens)
      .subspan((chunk * config.neighbours + neighbour) * length, length);
}

template <class Item>
OrderedJson json_list(int64_t count, const Item& item) {
  OrderedJson list = OrderedJson::array();
  for (int64_t at = 0; at < count; ++at) list.push_back(item(at));
  return list;
}

}  // namespace

OrderedJson neighbours_as_json(std::span<const Sample> rows, const NeighbourConfig& config) {
  return json_list(std::ssize(rows), [&](int64_t row) {
    return json_list(chunks_of(rows[row], config), [&](int64_t chunk) {
      return json_list(config.neighbours, [&](int64_t neighbour) {
        const std::span<const int32_t> tokens = passage(rows[row], config, chunk, neighbour);
        return std::vector(tokens.begin(), tokens.end());
      });
    });
  });
}

std::string neighbours_as_text(const Sample& row, const NeighbourConfig& config,
                               const Tokenizer& tokenizer) {
  std::string text;
  for (int64_t chunk = 0; chunk < chunks_of(row, config); ++chunk) {
    for (int64_t neighbour = 0; neighbour < config.neighbours; ++neighbour) {
      const std::string words =
          retrieval::text_of(passage(row, config, chunk, neighbour), tokenizer);
      text += fmt::format("    chunk {}, neighbour {}: {}\n", chunk, neighbour, json_quoted(words));
    }
  }
  return text;
}

}  // namespace bevatron
