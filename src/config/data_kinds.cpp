#include "config/data_kinds.h"

#include "config/corpus_settings.h"
#include "config/data_settings.h"
#include "config/image_settings.h"
#include "config/infilling_settings.h"
#include "config/retrieval_settings.h"

namespace bevatron {
namespace {

/// The first that the flags ask for is the run's. Without any, the data is text.
constexpr std::array kDataKinds{read_pack_source, read_record_source, read_image_source,
                                read_question_source, read_raw_text_source};

/// With neither --part nor --split, all of a text is made the validation part.
Part choose_measured_part(const DataRequest& request, PretrainingDataConfig& data) {
  if (reads_images(request, data)) {
    data.split = image_splits(data, request.findings);
  } else if (!request.flags.has("--split")) {
    data.split = {0, 1, 0};
  }
  if (has_part(data, Part::valid)) return Part::valid;
  const Part part = has_part(data, Part::test) ? Part::test : Part::train;
  request.findings.note("there is no validation data, so the {} part is measured", part_name(part));
  return part;
}

}  // namespace

RunData read_run_data(DataRequest request) {
  const Flags& flags = request.flags;
  Findings& findings = request.findings;
  RunData data{.text = read_data(flags, request.vocabulary, request.seq_length, findings),
               .part = request.part};
  if (request.schedule != nullptr) {
    data.text.order.micro_batch = request.schedule->micro_batch;
    data.text.order.dp_size = request.dp_size;
  } else {
    if (!data.part) data.part = choose_measured_part(request, data.text);
    request.wanted = only_for(*data.part, true);
  }
  if (request.vision) {
    data.image_format = read_image_format(flags, *request.vision, request.vocabulary,
                                          request.source.info(), findings);
  }
  if (data.part && !reads_images(request, data.text)) require_part(data.text, *data.part, findings);
  for (DataKind* read_kind : kDataKinds) {
    std::shared_ptr<const DataSource> source = read_kind(request, data);
    if (!data.source) data.source = std::move(source);
  }
  data.neighbours = read_neighbours(flags, request.retro, findings);
  const bool is_text = !data.source;
  if (is_text) data.source = text_source(flags, data.text);
  if (is_text && data.neighbours)
    data.source = with_stored_neighbours(data.source, data.text.files(), *data.neighbours);
  data.source = read_infilling(request, data.source, is_text && !request.retro);
  return data;
}

}  // namespace bevatron
