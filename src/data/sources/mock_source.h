#pragma once

#include "data/sources/data_source.h"

namespace bevatron {

/// Synthetic documents in which a token mostly follows from the one before. They never repeat. A
/// part exists if it has a share of `split`.
std::shared_ptr<const DataSource> mock_source(const PerPart<double>& split);

}  // namespace bevatron
