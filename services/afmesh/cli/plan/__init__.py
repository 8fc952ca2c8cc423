"""`afmesh plan`: how many workers of each kind, and whether to split at all."""

import json
import sys

from afmesh.cli.plan import text
from afmesh.cli.terminal import plain
from afmesh.planner.config import PlanConfig
from afmesh.planner.service import make_plan
from afmesh.runtime.errors import StartupError


def main(name: str, config: PlanConfig, as_json: bool) -> int:
    """Returns 0 if something fits, 1 if nothing does or bears the rate, and 2 if the question cannot be answered."""
    try:
        plan = make_plan(name, config)
        report = plan.report(name)
        if as_json:
            print(json.dumps(report, indent=2))
        else:
            text.show(report, plan.predictor)
        if config.plot and plan.ranked:
            from afmesh.cli.plan.plot import draw

            draw(name, plan, config.plot)
        elif config.plot:
            print("Nothing fits, so nothing is drawn.", file=sys.stderr)
    except StartupError as error:
        print(plain(f"error: {error}"), file=sys.stderr)
        return 2
    return int(not plan.ranked or bool(report["demand"] and not report["demand"]["met"]))
