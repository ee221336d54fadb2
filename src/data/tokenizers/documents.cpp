#include "data/tokenizers/documents.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "data/tokenizers/json_reading.h"
#include "data/tokenizers/spelling.h"
#include "data/tokenizers/tokenizer_class.h"

namespace bevatron {
namespace {

using json_reading::checked_id;
using json_reading::field;
using json_reading::text_field;

Json merges_of(const PieceModel& model, MergeOrder order) {
  std::vector<const PieceModel::Piece*> pieces;
  std::unordered_map<std::string_view, const PieceModel::Piece*> by_text;
  for (const PieceModel::Piece& piece : model.pieces) {
    if (order == MergeOrder::by_score && piece.type != PieceModel::Type::normal) continue;
    pieces.push_back(by_text[piece.text] = &piece);
  }
  if (order == MergeOrder::by_score) {
    std::ranges::stable_sort(pieces, std::greater(), &PieceModel::Piece::score);
  }
  Json merges = Json::array();
  for (const PieceModel::Piece* piece : pieces) {
    const std::string_view text = piece->text;
    for (size_t cut = 1; cut < text.size(); ++cut) {
      if (by_text.contains(text.substr(0, cut)) && by_text.contains(text.substr(cut))) {
        merges.push_back(Json::array({text.substr(0, cut), text.substr(cut)}));
      }
    }
  }
  return merges;
}

void add_framing(const Json& processor, Framing& framing) {
  const std::string type = text_field(processor, "type");
  std::vector<int32_t> before;
  if (type == "Sequence") {
    for (const Json& inner : processor.at("processors")) add_framing(inner, framing);
  } else if (type == "TemplateProcessing") {
    std::vector<int32_t>* side = &before;
    for (const Json& item : processor.at("single")) {
      const Json* token = field(item, "SpecialToken");
      if (token == nullptr) {
        side = &framing.after;
        continue;
      }
      const std::string name = token->at("id");
      for (const Json& id : processor.at("special_tokens").at(name).at("ids")) {
        side->push_back(checked_id(id, name));
      }
    }
  } else if (type == "RobertaProcessing" || type == "BertProcessing") {
    before.push_back(checked_id(processor.at("cls").at(1), "cls"));
    framing.after.push_back(checked_id(processor.at("sep").at(1), "sep"));
  } else if (type != "ByteLevel") {
    fail("the post-processor {} is not supported", excerpt(type));
  }
  framing.before.insert(framing.before.begin(), before.begin(), before.end());
}

bool is_plain_bpe(const PieceModel& model) {
  const auto is_irregular = [](const PieceModel::Piece& piece) {
    return piece.type == PieceModel::Type::user_defined || piece.type == PieceModel::Type::unused;
  };
  return model.is_bpe && model.marks_word_starts && !model.normalizes && !model.squeezes_spaces &&
         std::ranges::none_of(model.pieces, is_irregular);
}

}  // namespace

Json document_of_pieces(const PieceModel& model, MergeOrder order) {
  Json document = Json::object();
  Json& ids = document["model"]["vocab"] = Json::object();
  for (size_t id = 0; id < model.pieces.size(); ++id) ids[model.pieces[id].text] = id;
  document["model"]["merges"] = merges_of(model, order);
  return document;
}

Json added_tokens_json(std::span<const AddedToken> tokens) {
  std::vector<AddedToken> sorted(tokens.begin(), tokens.end());
  std::ranges::sort(sorted, {}, &AddedToken::id);
  Json list = Json::array();
  for (const AddedToken& token : sorted) {
    list.push_back({{"id", token.id},
                    {"content", token.content},
                    {"single_word", false},
                    {"lstrip", token.strips_left},
                    {"rstrip", token.strips_right},
                    {"normalized", token.normalized},
                    {"special", token.special}});
  }
  return list;
}

Json framing_json(const AddedToken* first, const AddedToken* last) {
  Json tokens = Json::object();
  const auto framed = [&](const char* sequence, int type) {
    const auto item = [&](const char* kind, const std::string& id) {
      return Json{{kind, {{"id", id}, {"type_id", type}}}};
    };
    Json items = Json::array();
    const auto add = [&](const AddedToken* token) {
      if (token == nullptr) return;
      items.push_back(item("SpecialToken", token->content));
      tokens[token->content] = {{"id", token->content},
                                {"ids", Json::array({token->id})},
                                {"tokens", Json::array({token->content})}};
    };
    add(first);
    items.push_back(item("Sequence", sequence));
    add(last);
    return items;
  };
  const Json single = framed("A", 0);
  Json pair = single;
  for (const Json& item : framed("B", 1)) pair.push_back(item);
  return {{"type", "TemplateProcessing"},
          {"single", single},
          {"pair", pair},
          {"special_tokens", tokens}};
}

Framing read_framing(const Json& processor) {
  Framing framing;
  if (!processor.is_null()) add_framing(processor, framing);
  framing.before_prompt = framing.before;
  return framing;
}

std::string sentencepiece_as_json(const SentencePieceDescription& description) {
  using Space = SentencePieceDescription::Space;
  const PieceModel& model = description.model;
  if (!is_plain_bpe(model)) return {};
  Json document = document_of_pieces(model, MergeOrder::by_score);
  apply_class_rules(TokenizerClass::llama,
                    {{"add_prefix_space", model.adds_space},
                     {"legacy", description.space != Space::only_at_start}},
                    document);
  document["model"]["unk_token"] = model.pieces.at(model.unknown).text;
  document["model"]["byte_fallback"] = model.byte_fallback;
  if (model.adds_space && description.space == Space::each_stretch) {
    document["normalizer"] = {{"type", "Prepend"}, {"prepend", kSpaceMark}};
  }
  document["added_tokens"] = added_tokens_json(description.added_tokens);
  std::optional<AddedToken> first;
  for (const int32_t id : description.framing.before_prompt) first = {model.pieces.at(id).text, id};
  document["post_processor"] = framing_json(first ? &*first : nullptr, nullptr);
  return document.dump() + '\n';
}

}  // namespace bevatron
