#include "data/multimodal/dialogue.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/energon/fields.h"
#include "data/images/image_format.h"
#include "data/multimodal/markers.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

Conversation exchange(std::string question, std::string answer) {
  return {{Role::user, std::move(question)}, {Role::assistant, std::move(answer)}};
}

std::string without_markers(std::string_view text) { return replace_all(text, kImageMarker, ""); }

/// Two corners, or four.
std::string region_text(const Json& box) {
  if (!box.is_array() || (box.size() != 4 && box.size() != 8)) {
    fail("a box of `words_boxes` must be a list of 4 or 8 numbers");
  }
  std::string corners;
  for (size_t at = 0; at < box.size(); at += 2) {
    corners += fmt::format("{}({},{})", at > 0 ? "," : "", text_of(box[at], "words_boxes"),
                           text_of(box[at + 1], "words_boxes"));
  }
  return fmt::format("<{0}>{1}</{0}>", box.size() == 4 ? "box" : "quad", corners);
}

class DialogueWriter {
 public:
  DialogueWriter(const DatasetEntry& dataset, std::string_view key, const TarSample& sample,
                 const PromptBook& prompts, RandomKey random)
      : dataset_(dataset),
        key_(key),
        fields_(sample, dataset.field_map),
        prompts_(prompts),
        random_(random) {}

  Dialogue write() const {
    Dialogue dialogue = words();
    const bool has_list = dataset_.type == SampleType::dialogue;
    const std::vector<std::string_view> files = fields_.images(has_list ? "images" : "image");
    if (!has_list && files.empty()) fail("there is no image");
    for (const ChatTurn& turn : dialogue.turns) {
      if (turn.content.empty() && turn.role != Role::user) fail("a turn is empty");
    }
    for (const size_t image : place_images(dialogue.turns, files.size())) {
      dialogue.image_files.push_back(files[image]);
    }
    for (const ChatTurn& turn : dialogue.turns) {
      if (turn.content.empty()) fail("a turn is empty");
    }
    return dialogue;
  }

 private:
  Dialogue words() const {
    switch (dataset_.type) {
      case SampleType::captioning: return {.turns = caption(), .instructed = false};
      case SampleType::multiple_choice: return {multiple_choice()};
      case SampleType::ocr: return {transcription()};
      case SampleType::dialogue:
        return {.turns = conversation_of(fields_.value("texts")), .yields_tiles = true};
      case SampleType::question: break;
    }
    if (key_has("llava") || has_flavor("is_llava_training")) {
      return {.turns = exchange("", answer()), .instructed = false};
    }
    return {exchange(question(), answer())};
  }

  bool key_has(std::string_view word) const { return key_.find(word) != key_.npos; }
  bool has_flavor(std::string_view name) const { return dataset_.flavors.contains(name); }

  std::string prompt(const std::string& list) const {
    return prompts_.draw(list, random_.with("prompt"));
  }
  std::string prompt(const std::string& list, std::string_view filling) const {
    return replace_all(prompt(list), "{}", filling);
  }

  /// The text without its margins, or one of its lines if the data set asks for that.
  std::string passage(std::string_view text) const {
    text = trimmed(text);
    if (!has_flavor("SplitByLine")) return std::string(text);
    size_t line = draw_index(random_.with("line"), std::ranges::count(text, '\n') + 1);
    for (; line > 0; --line) text.remove_prefix(text.find('\n') + 1);
    return std::string(text.substr(0, text.find('\n')));
  }

  Conversation caption() const {
    return exchange(fmt::format("{}\n{}\n", kImageMarker, prompt("CaptioningPretraining.raw")),
                    passage(fields_.text("caption")));
  }

  std::string question() const {
    std::string context = fields_.text("context");
    if (key_has("docvqa")) return prompt("VQASFT.docvqa", context);
    return has_flavor("VQASFT") ? prompt("VQASFT.raw", context) : context;
  }

  std::string answer() const {
    const Json answers = fields_.value("answers");
    if (!answers.is_array()) return text_of(answers, "answers");
    const Json weights =
        fields_.is_mapped("answer_weights") ? fields_.value("answer_weights") : Json();
    const auto is_weight = [](const Json& weight) { return weight.is_number() && weight >= 0; };
    if (!weights.is_array() || weights.size() != answers.size() ||
        !std::all_of(weights.begin(), weights.end(), is_weight)) {
      fail("a list of answers needs as many `answer_weights`, none of them negative");
    }
    double sum = 0;
    for (const Json& weight : weights) sum += weight.get<double>();
    double left = random_unit(random_.with("answer"), 0) * sum;
    for (size_t at = 0; at < answers.size(); ++at) {
      left -= weights[at].get<double>();
      if (left < 0) return text_of(answers[at], "answers");
    }
    fail("no answer has a weight above 0");
  }

  Conversation multiple_choice() const {
    const Json choices = fields_.value("choices");
    if (!choices.is_array() || choices.size() > 26) fail("`choices` must be a list of at most 26");
    const Json correct =
        fields_.is_mapped("correct_choice_idx") ? fields_.value("correct_choice_idx") : Json(0);
    if (!correct.is_number_integer() || correct < 0 || correct >= choices.size()) {
      fail("`correct_choice_idx` must count from 0 to one of the {} choices", choices.size());
    }
    const auto letter = [](size_t index) { return std::string(1, static_cast<char>('A' + index)); };
    std::string text = fields_.text("context") + "\n";
    for (size_t at = 0; at < choices.size(); ++at) {
      text += fmt::format("{}. {}\n", letter(at), text_of(choices[at], "choices"));
    }
    return exchange(text + "Answer with the option's letter from the given choices directly.",
                    letter(correct.get<size_t>()));
  }

  /// The key chooses the task: a page's text, all words with their places, or one word or place.
  Conversation transcription() const {
    const std::string text = without_markers(fields_.text("text"));
    if (key_has("pdfa")) return exchange(prompt("DocPretraining.raw"), passage(text));
    const Json boxes = fields_.value("words_boxes");
    if (key_has("multi")) return exchange(prompt("DocPretraining.ocr_multi"), labels(text, boxes));
    const std::string region = region_text(boxes);
    return draw_index(random_.with("task"), 2) == 0
               ? exchange(prompt("DocPretraining.referring_grounding", text), region)
               : exchange(prompt("DocPretraining.grounded_ocr", region), text);
  }

  std::string labels(const std::string& text, const Json& boxes) const {
    const auto label = [](std::string_view words, const Json& box) {
      return fmt::format("<ref>{}</ref>{}", without_markers(words), region_text(box));
    };
    if (!boxes.is_array() || boxes.empty() || !boxes[0].is_array()) return label(text, boxes);
    const Json words = fields_.value("words_text");
    if (!words.is_array() || words.size() < boxes.size()) fail("`words_text` lacks a box's text");
    std::string all;
    for (size_t at = 0; at < boxes.size(); ++at) {
      all += label(text_of(words[at], "words_text"), boxes[at]);
    }
    return all;
  }

  const DatasetEntry& dataset_;
  std::string_view key_;
  SampleFields fields_;
  const PromptBook& prompts_;
  RandomKey random_;
};

}  // namespace

Dialogue make_dialogue(const DatasetEntry& dataset, std::string_view sample_key,
                       const TarSample& sample, const PromptBook& prompts, RandomKey random) {
  return DialogueWriter(dataset, sample_key, sample, prompts, random).write();
}

}  // namespace bevatron
