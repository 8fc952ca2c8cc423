"""How prompts share a lane's steps with decode, and what requests then see."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from afmesh.planner.deployment.shapes import Shape, SteadyState
from afmesh.planner.hardware.cluster import Device
from afmesh.planner.hardware.software import REQUEST_SECONDS, ROUTER_TOKENS_PER_S
from afmesh.planner.workload import Workload
from afmesh.runtime.config import EngineConfig
from afmesh.spec.sizes import MAX_ROWS, chunk_within

MAX_LOAD = 0.8  # of the room for prompts. Past it, their queue grows steeply
_BUDGET_UNIT = 256

AnyShape = TypeVar("AnyShape", bound=Shape)


def step_tokens(work: Workload, device: Device, shape: Shape, sequences: int) -> int:
    """`--max-num-batched-tokens`: the default, unless that many sequences and their prompts need more."""
    if work.step_tokens:
        return work.step_tokens
    wanted = sequences * (1 + work.prompt * work.prompt_weight / work.output / MAX_LOAD)
    wanted = min(math.ceil(wanted / _BUDGET_UNIT) * _BUDGET_UNIT, MAX_ROWS * shape.microbatches) if work.prompt else 0
    return max(EngineConfig().step_tokens(device.on_gpu), shape.least_tokens, sequences, wanted)


def with_budgets(work: Workload, device: Device, shapes: list[AnyShape]) -> list[AnyShape]:
    """Each also with larger chunks, which take fewer steps over a prompt, and hold the others up for longer."""
    if work.step_tokens:
        return shapes
    usual, prompt = EngineConfig().step_tokens(device.on_gpu), work.prompt * work.prompt_weight
    return shapes + [replace(own, least_tokens=4 * usual) for own in shapes if prompt > usual / own.microbatches]


@dataclass(frozen=True)
class Mix:
    """A lane whose places are all taken. A step is plain, or has a chunk of a prompt beside its decode."""

    work: Workload
    lanes: int
    places: float
    on_gpu: bool
    chunks: int = 0  # the steps that one prompt takes
    arrivals: float = 0.0  # requests in a step
    load: float = 0.0  # the share of the budget's room that their prompts take
    share: float = 0.0  # of the steps: those with a chunk

    @classmethod
    def of(cls, work: Workload, device: Device, shape: Shape, sequences: int) -> "Mix":
        lanes = min(shape.microbatches, sequences)
        places = sequences / lanes
        if not work.prompt:
            return cls(work, lanes, places, device.on_gpu)
        room = max(step_tokens(work, device, shape, sequences) // shape.microbatches - places + 1, 1)
        room = chunk_within(math.ceil(room), work.prompt_weight if sequences > 1 else 1)
        chunks = math.ceil(work.prompt / room)
        stay = chunks + work.output - 1  # the last chunk gives the first token
        arrivals = min(places / stay, room / work.prompt)
        load = arrivals * work.prompt / room
        return cls(
            work, lanes, places, device.on_gpu, chunks, arrivals, load, max(1 - (1 - chunks / stay) ** places, load)
        )

    @property
    def chunk(self) -> float:
        """Its tokens, on average. Short prompts that come together share a step."""
        return self.share and self.arrivals * self.work.prompt / self.share

    def steady_state(self, plain: SteadyState, mixed: SteadyState) -> SteadyState:
        """From a step of each kind."""
        if not self.share:
            return plain
        mean, output = blend(plain, mixed, self.share), self.work.output
        # A request does not wait between two tokens for its own prompt.
        others = max(self.places * self.share - self.arrivals * self.chunks, 0.0)
        seen = min(others / (self.arrivals * (output - 1)), self.share) if output > 1 else 0.0
        between = plain.step + seen * (mixed.step - plain.step)
        way = REQUEST_SECONDS + self.places / ROUTER_TOKENS_PER_S  # a first token is the last of its step's
        return mean._replace(
            step=between,
            first_token=way + self._wait(mean.step, mixed.step) + self.chunks * mixed.step,
            duty=self.arrivals * output / mean.step * between / self.places,
        )

    def _wait(self, mean_step: float, mixed_step: float) -> float:
        """For a lane to end its step, and on a GPU also the one that is launched behind it, and for earlier prompts.

        The last is Sakasegawa's estimate for random arrivals at several servers of constant speed.
        """
        others = 1 - 1 / (self.places * self.lanes)
        load, lanes = min(self.load * others, MAX_LOAD), self.lanes
        service = self.load / self.arrivals * mixed_step
        queue = service * load ** (math.sqrt(2 * lanes + 2) - 1) / (2 * lanes * (1 - load))
        return float(min(others * self.places, 1.0) * mean_step * (self.on_gpu + 1 / (lanes + 1)) + queue)


def blend(one: SteadyState, other: SteadyState, share: float) -> SteadyState:
    """When that share of the steps is like `other`."""
    step = (1 - share) * one.step + share * other.step
    weight = share * other.step / step

    def mean(first: float, second: float) -> float:
        return first + weight * (second - first)

    return (other if weight > 0.5 else one)._replace(
        step=step,
        busy={name: mean(own, other.busy[name]) for name, own in one.busy.items()},
        prefill=(mean(one.prefill[0], other.prefill[0]), mean(one.prefill[1], other.prefill[1])),
    )
