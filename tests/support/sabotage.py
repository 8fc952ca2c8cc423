"""Runs `afmesh` with a fault that no signal could cause. AFMESH_TEST_FAULT names it, and its arguments follow a comma.

hang[,SECONDS]  SIGUSR2 blocks the engine thread, as a stuck kernel would. SECONDS shortens the watchdog's deadline.
hang_with_gil   SIGUSR2 blocks it in a call that keeps the GIL.
cuda_error      SIGUSR2 has a kernel fail.
unreachable     It joins with an address at which nobody listens.
deaf            It accepts links, but no frame ever arrives.
brief_drain,S   It drains for S seconds.
held_move,N     Its Nth change of a layer waits for SIGUSR2.
outrun          The engine thread pauses after each word to the event loop, which so always acts on it first.
cut_off         SIGUSR2 parts it from the registry, and the next lets it return.
"""

import asyncio
import ctypes
import itertools
import os
import signal
import sys
import threading
import time

COMMAND = [sys.executable, "-P", __file__]
VARIABLE = "AFMESH_TEST_FAULT"


def _on_signal(fault):
    from afmesh.worker.thread import EngineThread

    def run():
        print("the fault has fired", file=sys.stderr, flush=True)
        fault()

    def start(self, stock=EngineThread.__init__):
        stock(self)
        self._loop.add_signal_handler(signal.SIGUSR2, self.post, run)

    EngineThread.__init__ = start


def stuck_kernel():
    threading.Event().wait()


def hang(seconds=None):
    from afmesh.worker import watchdog

    watchdog.STALL_SECONDS = float(seconds or watchdog.STALL_SECONDS)
    _on_signal(stuck_kernel)


def hang_with_gil():
    from afmesh.worker import watchdog

    def stuck_driver_call():
        ctypes.PyDLL(None).sleep(3600)

    watchdog._EVENT_LOOP_SECONDS = 5
    _on_signal(stuck_driver_call)


def cuda_error():
    import torch

    _on_signal(lambda: torch.zeros(1, device="cuda")[torch.full((1,), 99, device="cuda")])


def unreachable():
    from afmesh.runtime import network
    from afmesh.worker import base

    closed = network.bind("127.0.0.1", 0, "nothing", listen=False)

    def server(*arguments, stock=base.rpc.mesh_server):
        return stock(*arguments)[0], closed.getsockname()[1]

    base.rpc.mesh_server = server


def deaf():
    from afmesh.transport.inbound import Inbound

    def accept(*arguments, stock=Inbound.accept):
        link, terms = stock(*arguments)
        terms.key ^= 1
        print("the fault has fired", file=sys.stderr, flush=True)
        return link, terms

    Inbound.accept = accept


def brief_drain(seconds):
    from afmesh.ffn import worker

    worker.DRAIN_SECONDS = float(seconds)


def held_move(count):
    from afmesh.ffn.holdings import Holdings

    released, changes = threading.Event(), itertools.count(1)
    signal.signal(signal.SIGUSR2, lambda *_: released.set())

    async def rebuild(*arguments, stock=Holdings._rebuild):
        if next(changes) == int(count):
            print("the fault has fired", file=sys.stderr, flush=True)
            await asyncio.to_thread(released.wait)
        await stock(*arguments)

    Holdings._rebuild = rebuild


def outrun():
    from afmesh.worker.thread import EngineThread

    def to_loop(*arguments, stock=EngineThread.to_loop):
        stock(*arguments)
        time.sleep(0.2)

    EngineThread.to_loop = to_loop


def cut_off():
    from afmesh.membership.client import Membership
    from afmesh.runtime.lifecycle import first_of

    async def keep_lease(*arguments, stock=Membership._keep_lease):
        signals = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, signals.put_nowait, None)
        while True:
            await first_of(stock(*arguments), signals.get())
            await signals.get()

    Membership._keep_lease = keep_lease


def prepare():
    if fault := os.environ.get(VARIABLE):
        name, *arguments = fault.split(",")
        globals()[name](*arguments)


if __name__ == "__main__":
    from afmesh.cli import main as cli

    stock = cli.run_service
    cli.run_service = lambda *arguments: (prepare(), stock(*arguments))  # once the command has made its imports
    cli.main()
