#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/profile/profile.h"

namespace bevatron {

/// A backend that does what `inner` does, and adds each op to `profile`. Both must outlive it.
std::unique_ptr<Backend> make_profiled_backend(Backend& inner, Profile& profile);

}  // namespace bevatron
