"""Tables of costs for the planner. Under those measured for a tiny model, `auto` would depend on the machine.

Run as a program, this is the `tidar` command with those tables.
"""

import sys

import pytest

from modeling_tidar.drafting.costs import Costs

# What the steps of a large model cost on a CPU. A draft model's take a tenth of that.
MODEL_COSTS = Costs([1, 64], [0.04, 0.12], masks=0.004, guessing=0.001)
DRAFT_COSTS = Costs([1, 64], [0.004, 0.012])


def use_fixed_costs(patch):
    patch.setattr("modeling_tidar.generation.runtime.measure_costs", lambda *_: MODEL_COSTS)
    patch.setattr("modeling_tidar.generation.draft_runners.measure_costs", lambda *_: DRAFT_COSTS)
    patch.setattr("modeling_tidar.runners.compiled.preparation.measure_costs", lambda *_, repeats: MODEL_COSTS)


if __name__ == "__main__":
    from modeling_tidar.cli import main

    use_fixed_costs(pytest.MonkeyPatch())
    sys.exit(main(sys.argv[1:]))
