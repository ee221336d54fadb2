#pragma once

#include <arrow/type_fwd.h>

#include <memory>

#include "data/rows/arrow_plugin.h"

namespace bevatron {

/// `batch` must have passed Arrow's full validation.
std::unique_ptr<ArrowRows> rows_of_batch(std::shared_ptr<arrow::RecordBatch> batch);

}  // namespace bevatron
