// Loads a checkpoint once, and continues each line of standard input.

#include <bevatron/bevatron.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "Usage: complete CHECKPOINT\n";
    return 2;
  }
  bevatron::LanguageModel model(argv[1]);
  bevatron::LanguageModel::Sampling greedy;
  greedy.max_tokens = 20;
  greedy.temperature = 0;
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << line + model.generate(line, greedy) << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
