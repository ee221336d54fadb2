#pragma once

#include "data/data_history.h"
#include "data/file_digest.h"
#include "data/instruction_data.h"
#include "data/tokenizer.h"

namespace bevatron {

/// The facts of the parts that have `requested` samples, from `instructions` if there are any.
/// It reads the lengths of all sequences, and what file_digest does of each file.
std::vector<DataFact> describe_data(const PretrainingDataConfig& data,
                                    const std::optional<InstructionData>& instructions,
                                    const PerPart<int64_t>& requested);

/// The history of a run that begins now: those facts, and the order of its training sets.
DataHistory survey_data(const PretrainingDataConfig& data,
                        const std::optional<InstructionData>& instructions,
                        const PerPart<int64_t>& requested);

/// The facts of a run of which only these settings are known. A `seq_length` of 0 is unknown.
std::vector<DataFact> order_facts(uint64_t seed, int64_t seq_length,
                                  const std::optional<LoaderOrder>& order);

/// Of the text of each id, and of the end token.
uint64_t vocabulary_digest(const Tokenizer& tokenizer);

DataFact digest_fact(std::string_view name, uint64_t digest, std::string files);

}  // namespace bevatron
