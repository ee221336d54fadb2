#pragma once

#include "launch/session.h"

namespace bevatron {

/// After a plan, puts back the files that undo.bash saw its script change, and removes the new
/// ones. A new folder goes only if that leaves it empty.
void undo_changes(const Session& session, const Log& log);

}  // namespace bevatron
