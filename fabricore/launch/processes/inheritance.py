"""The caller's side of what its ranks take over: the messages that carry its state, and answers to their requests."""

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType

from fabricore.launch.forkserver.messages import Command
from fabricore.launch.imports import ModuleFiles
from fabricore.launch.inherit.fresh import FreshImport
from fabricore.launch.inherit.logs import LoggingState, Record
from fabricore.launch.inherit.modules import CallersModules, Question
from fabricore.launch.inherit.process import ProcessEnv, ProcessNews
from fabricore.launch.inherit.torch_state import TorchState
from fabricore.launch.inherit.values import Node, Scope
from fabricore.launch.job import Job
from fabricore.launch.processes.messages import Run
from fabricore.launch.processes.payload import Payload, can_pickle, pack_job
from fabricore.launch.processes.supervisor import Supervisor

# Lets the pytest plugin run something in each rank before the job's modules are imported.
rank_preparation: ContextVar[Callable[[], None] | None] = ContextVar("rank_preparation", default=None)

Reply = Callable[[object], None]


class Inheritance:
    """It is made before any rank starts, and raises if the job cannot be pickled. A restart uses the same one.

    Args:
        job: The first.
        is_for_forks: Whether the ranks are forks of this process, and so have its modules and that job.
    """

    def __init__(self, job: Job, is_for_forks: bool) -> None:
        self.payload = None if is_for_forks else pack_job(job)
        self.torch_state = TorchState.capture(is_for_forks)
        self.process_env = ProcessEnv.capture()
        self.prepare = rank_preparation.get()
        self.modules = CallersModules(self.prepare)
        self._is_for_forks = is_for_forks
        # The objects that lasting ranks have their own of.
        self._residents = (job.args[0], job.member)
        self._handlers: dict[int, logging.Handler] = {}
        self._logging = LoggingState.capture(self._handlers)
        self._outlines: tuple[object, object] = None, None
        # The script's functions that the ranks have, by name, and the classes that results may name by token.
        self._functions: dict[str, FunctionType] = {}
        self._classes: set[type] = set()

    def first_run(self) -> Run:
        self.modules.job = self.payload.packer if self.payload else None
        survey = None if self._is_for_forks else self.modules.capture()
        return Run(self.payload is not None, *self._definitions(self.payload), None, self._logging, survey, [])

    def next_run(self, job: Job) -> tuple[Run, Payload]:
        """For lasting ranks: the job, with what has changed in this process since the last one."""
        payload = pack_job(job, self._residents, self._edited_functions())
        self.modules.job = payload.packer
        survey, changes = (None, []) if self._is_for_forks else self.modules.capture_news()
        news = logs = None
        before, self._outlines = self._outlines, (ProcessEnv.outline(), LoggingState.outline())
        if self._outlines[0] != before[0]:
            process_env, self.process_env = self.process_env, ProcessEnv.capture()
            news = ProcessNews.between(process_env, self.process_env)
        if self._outlines[1] != before[1]:
            logs, earlier = LoggingState.capture(self._handlers), self._logging
            self._logging, logs = logs, None if logs == earlier else logs
        return Run(True, *self._definitions(payload), news, logs, survey, changes), payload

    def _definitions(self, payload: Payload | None) -> tuple[ModuleFiles, list[str]]:
        if payload is None:
            return {}, []
        self._classes.update(payload.classes)
        self._functions.update((name, each) for name, each in payload.script.items() if isinstance(each, FunctionType))
        return payload.module_files, [name for name, each in payload.script.items() if isinstance(each, type)]

    def _edited_functions(self) -> Sequence[FunctionType]:
        """The new forms of functions that the ranks have. Objects there may call one that the job does not name."""
        namespace = vars(sys.modules["__main__"])
        edited = (namespace.get(name) for name, sent in self._functions.items() if namespace.get(name) is not sent)
        return [function for function in edited if isinstance(function, FunctionType) and can_pickle(function)]

    def serve(self, supervisor: Supervisor, command: Command | None) -> None:
        """Have the supervisor's console take the ranks' records and questions. `command` is what starts a rank."""
        # By scope, the questions that wait for a fresh import.
        waiting: dict[str, list[tuple[Question, Reply]]] = {}

        def on_record(record: Record, reply: Reply) -> None:
            handler, size = self._handlers[record.handler], sum(len(each[0]) for each in record.attributes.values())
            supervisor.output.call(lambda: handler.handle(record.rebuild()), size)
            # Without the reply the rank slows down, as it does when its output is not read.
            if not supervisor.output.holds_ranks_up:
                reply(None)

        def on_question(question: Question, reply: Reply) -> None:
            if (key := repr(question.scope)) in waiting:
                waiting[key].append((question, reply))
            elif isinstance(answer := self.modules.answer(question), FreshImport):
                waiting[key] = [(question, reply)]
                supervisor.start_helper(command, answer, functools.partial(on_fresh, question.scope))
            else:
                reply(answer)

        def on_fresh(scope: Scope, values: object) -> None:
            self.modules.add_fresh(scope, values if isinstance(values, Node | str) else "its process has died")
            for question, reply in waiting.pop(repr(scope)):
                on_question(question, reply)

        supervisor.console.services = {Record: on_record, Question: on_question}
