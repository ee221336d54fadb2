#pragma once

#include "launch/session.h"

namespace bevatron {

/// After a plan or a dry run, refills the files that undo.bash saw its script empty. Where one has
/// other contents by now, the old ones go beside it as NAME.before-plan. It never overwrites or
/// removes anything.
void restore_emptied_files(const Session& session, const Log& log);

}  // namespace bevatron
