"""Fails a unit test, or a fixture of it, that starts a process or sleeps. Such a test belongs in `integration`."""

import asyncio
import multiprocessing.process
import sys
import time

import pytest

from afmesh.runtime.scratch import JANITOR

_STARTS_A_PROCESS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.exec"}
_offences = None  # a list while a unit test is being set up or run


def _refuse(what):
    _offences.append(what)  # in case the code under test swallows the error
    raise AssertionError(f"a unit test must not {what}")


def _audit(event, arguments):
    if event == "subprocess.Popen" and JANITOR in arguments[1]:  # a temporary folder's, which ends with its block
        return
    if _offences is not None and event in _STARTS_A_PROCESS:
        _refuse(f"start a process: {event}{arguments[:2]}")


def _guarded():
    global _offences
    give_way = asyncio.sleep
    _offences = offences = []
    try:
        with pytest.MonkeyPatch.context() as patch:
            # Python 3.11 has no audit event for any of these.
            patch.setattr(time, "sleep", lambda _: _refuse("sleep"))
            patch.setattr(asyncio, "sleep", lambda delay, *rest: _refuse("sleep") if delay else give_way(0, *rest))
            patch.setattr(multiprocessing.process.BaseProcess, "start", lambda _: _refuse("start a process"))
            result = yield
    finally:
        _offences = None
    assert not offences, f"a unit test must not {offences[0]}"
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _guarded())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _guarded())


sys.addaudithook(_audit)
