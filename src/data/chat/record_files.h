#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/log.h"
#include "data/chat/conversation_encoder.h"
#include "data/chat/encoded_records.h"
#include "data/chat/record_reader.h"
#include "data/parts.h"

namespace bevatron {

/// The records that have one fault.
struct FaultyRecords {
  int64_t count = 0;
  std::string first;  ///< Its file and place.
  int64_t longest = 0;
};

struct RecordFiles {
  EncodedRecords kept;
  std::vector<int64_t> kept_rows;  ///< For each of their texts, its row among those of all files.
  int64_t rows = 0;
  FaultyRecords too_long;                          ///< Dropped.
  FaultyRecords unanswered;                        ///< Dropped.
  FaultyRecords unasked;                           ///< Kept, although no user says anything.
  FaultyRecords cut;                               ///< Documents that are kept as several records.
  std::map<std::string, FaultyRecords> unread;     ///< By the key that is passed over.
  std::map<std::string, FaultyRecords> unwritten;  ///< By the key that the template leaves out.
  std::set<std::string> found_columns;             ///< Of those that were to be renamed.
};

struct RecordSettings {
  int64_t max_tokens = 0;  ///< A longer conversation is dropped, never cut.
  ColumnChoice columns;
  int threads = 0;                                        ///< 0 uses every core.
  std::optional<RecordKind> kind = RecordKind::examples;  ///< Without one, the first row decides.
};

/// Reads the files in order. The result does not depend on the threads.
RecordFiles encode_record_files(const std::vector<Path>& files, const ConversationEncoder& encoder,
                                const RecordSettings& settings, const Log& log = {});

/// Deals the rows out to the parts by one fixed shuffle, so that neither the seed nor the limit on
/// length moves a row to another part. A part with a share gets at least one row.
PerPart<EncodedRecords> split_records(const RecordFiles& files, const PerPart<double>& shares);

}  // namespace bevatron
