#pragma once

#include "backend/cpu/team.h"
#include "ops/matmul.h"

// Products with few rows, as in generation: b is read once, in place. The bits are those that the
// same rows have among many.

namespace bevatron::cpu {

bool has_few_rows(const Matmul& op);
void multiply_few_rows(Team& team, const Matmul& op);
/// Only the columns from `first` to `end`.
void multiply_few_rows(Worker& worker, const Matmul& op, int64_t first, int64_t end);

}  // namespace bevatron::cpu
