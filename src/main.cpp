#include "cli/program.h"

int main(int argc, char** argv) { return bevatron::run_program(argv[0], {argv + 1, argv + argc}); }
