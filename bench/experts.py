"""Times a training step of two small mixtures of experts against transformers' best mode.

The method is that of families.py. transformers' "batched_mm" copies an expert's matrices for each
token, which takes gigabytes here, so it is tried only if --modes names it.
"""

import argparse

from families import read_arguments, report

ATTENTION = dict(num_hidden_layers=4, hidden_size=512, num_attention_heads=8, num_key_value_heads=4)
MIXTURES: dict[str, dict[str, int]] = {
    "mixtral": dict(num_local_experts=8, num_experts_per_tok=2, intermediate_size=1024),
    "qwen3_moe": dict(num_experts=64, num_experts_per_tok=8, moe_intermediate_size=192),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MIXTURES), help=", ".join(MIXTURES))
    modes = ["sdpa+eager", "sdpa+grouped_mm"]
    parser.add_argument("--modes", nargs="+", default=modes, help="ATTENTION+EXPERTS[-compiled]")
    arguments = read_arguments(parser)
    for family in arguments.families:
        report(family, ATTENTION | MIXTURES[family], arguments.modes, arguments)


if __name__ == "__main__":
    main()
