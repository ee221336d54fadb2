#pragma once

#include "formats/hugging_face/family.h"

namespace bevatron::hugging_face {

/// As Family::read, with the keys that all families share and in the simplest form.
ModelSpec read_family(const Family& family, const JsonField& config);

/// The model of that family which computes what `model` does: see nearest_config. Where there is
/// none, a UsageError says why.
ModelSpec fitted_to(const Family& family, ModelSpec model);

}  // namespace bevatron::hugging_face
