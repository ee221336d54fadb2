#pragma once

#include "config/data_kinds.h"

namespace bevatron {

/// `source`, rearranged if --fim-data says so. Only the samples of pretraining text can be.
std::shared_ptr<const DataSource> read_infilling(const DataRequest& request,
                                                 std::shared_ptr<const DataSource> source,
                                                 bool is_text);

}  // namespace bevatron
