#include "cli/gpus.h"

namespace bevatron {

int gpu_count() { return 0; }

std::string gpu_backend_description() { return ""; }

}  // namespace bevatron
