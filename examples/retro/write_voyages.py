"""Prints made-up reports of voyages, a paragraph each, whose facts recur across documents.

Each voyage has sixteen random facts and is reported four times, in differing words. There are too
many for a small model to memorise, so only another report can tell how one goes on.
"""

import itertools
import random

VOYAGES = 3000
REPORTS_PER_VOYAGE = 4
NAMES_PER_FACT = 40

SENTENCES = [
    ["Captain {} {} of {}", "Skipper {} {} from {}"],
    ["sailed the {} from {} to {}", "took the {} out of {} for {}"],
    ["with {} and {} aboard,", "with {} and {} as crew,"],
    ["carrying {} and {} for {}", "laden with {} and {} owed to {}"],
    ["past Cape {} and Mount {}", "by Cape {} and Mount {}"],
    ["until Saint {} Day, when {} met {} there.", "till Saint {} Day, as {} joined {} there."],
]


def main() -> None:
    generator = random.Random(1)
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = ["".join(parts).capitalize() for parts in itertools.product(syllables, repeat=2)]
    generator.shuffle(words)
    facts = sum(wordings[0].count("{}") for wordings in SENTENCES)
    choices = [words[fact * NAMES_PER_FACT :][:NAMES_PER_FACT] for fact in range(facts)]

    reports = []
    for _ in range(VOYAGES):
        voyage = [generator.choice(names) for names in choices]
        for _ in range(REPORTS_PER_VOYAGE):
            wording = " ".join(generator.choice(wordings) for wordings in SENTENCES)
            reports.append(wording.format(*voyage))
    generator.shuffle(reports)
    print("\n\n".join(reports))


if __name__ == "__main__":
    main()
