"""What a worker process does: it loads the plugins, and then answers the parent's requests."""

import faulthandler
import functools
import os
import pickle
import sys
import time
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection

from opdock import OpdockError, Registry, default_registry
from opdock_conformance import devices
from opdock_conformance.assignment import Assignment, CrashQuestion, Evidence, PlanRequest
from opdock_conformance.expectations import covering
from opdock_conformance.judge import Judge
from opdock_conformance.model import judging as model_judging
from opdock_conformance.model import planning as model_planning
from opdock_conformance.planning import plan
from opdock_conformance.results import Result
from opdock_conformance.subjects import Subjects
from opdock_conformance.workers.pickling import with_sealed_condition
from opdock_conformance.workers.progress_file import write_progress


def main(channel: int, progress_file: int) -> None:
    for descriptor in (channel, progress_file):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(all_threads=False)
    try:
        _answer_requests(Connection(channel), progress_file)
    except BaseException:
        traceback.print_exc()


def _answer_requests(parent: Connection, progress_file: int) -> None:
    folder, sys.path[:], pickled_plugins, options = parent.recv()
    os.chdir(folder)
    devices.configure()
    # Others' plugins load only now: one that starts TensorFlow's runtime cannot be forked.
    registry = Registry(pickle.loads(pickled_plugins)) if pickled_plugins else default_registry()
    announce = functools.partial(write_progress, progress_file)
    judge: Judge | model_judging.NodeJudge
    if options.model:
        judge = model_judging.NodeJudge(registry, options, announce)
    else:
        judge = Judge(Subjects(registry, options), announce)
    own_pid = os.getpid()
    while True:
        request = parent.recv()
        answer: object
        try:
            if isinstance(request, PlanRequest):
                make_plan = model_planning.plan if options.model else plan
                made = make_plan(registry, options, request.entries)
                sealed = [(owner, with_sealed_condition(entry)) for owner, entry in made.expected]
                answer = replace(made, expected=sealed)
            elif isinstance(request, CrashQuestion):
                answer = _covering_index(request)
            else:
                answer = _judge_and_time(judge, request)
        except OpdockError as error:
            answer = error
        if os.getpid() != own_pid:  # A kernel forked, and its child came back here.
            return
        parent.send(answer)


def _judge_and_time(judge: Judge | model_judging.NodeJudge, assignment: Assignment) -> Evidence:
    start = time.perf_counter()
    try:
        evidence = judge.judge(assignment)
    except Exception as error:  # The judge catches what a kernel raises, so this is no verdict.
        message = str(error) if isinstance(error, OpdockError) else traceback.format_exc(limit=-3)
        evidence = Evidence(Result.of(assignment.task, "failed", message), is_kit_error=True)
    seconds = round(time.perf_counter() - start, 3)
    return replace(evidence, result=evidence.result.changed(seconds=seconds))


def _covering_index(question: CrashQuestion) -> int | None:
    progress = question.progress
    entry = covering(question.expected, question.message, progress.attrs, progress.case.inputs)
    return None if entry is None else question.expected.index(entry)
